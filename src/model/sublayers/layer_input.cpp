#include "model/sublayers/sublayers.h"

namespace hysparse {
namespace {

class LayerInputSublayer final : public Sublayer {
 public:
  LayerInputSublayer(Loader& load, const LayerInputPlan& plan, const std::string& prefix)
      : plan_(plan),
        table_(load.matrix("model.layer_inputs.weight", WeightUse::table)),
        embedding_(load.projection(prefix + "embedding")),
        norm_(load.vector(prefix + "norm.weight")),
        gate_(load.projection(prefix + "gate")),
        down_(load.projection(prefix + "down")),
        junction_{.output_norm = load.vector(prefix + "output_norm.weight")} {}

  int64_t scratch_bytes(DType type) const override {
    return bytes_of(DType::f32, plan_.width) + bytes_of(type, plan_.width);
  }

  void run(Pass& pass) const override {
    Backend& backend = pass.backend;
    const int rows = pass.rows().query;
    const float epsilon = pass.plan.norm_epsilon;
    const Rows input = pass.scratch.take(rows, plan_.width, DType::f32);
    const Rows narrow = pass.scratch.take(rows, plan_.width);
    backend.embed(
        {table_, pass.step.lookups + int64_t{pass.layer} * pass.step.total_rows(), plan_.table_scale, input});
    pass.linear(pass.work.embedded(rows, pass.plan.hidden), embedding_.into(narrow));
    backend.add_update({input, narrow, norm_, epsilon});

    // The gate reads the stream as it is, without a norm.
    const Rows stream = pass.work.normed(rows, pass.plan.hidden);
    const Residual::Update update = pass.residual.take_update();
    backend.add_update({pass.residual.streams(rows), update.rows, update.norm, epsilon, nullptr, stream});
    pass.linear(stream, gate_.into(narrow));
    backend.gate_rows({narrow, input, plan_.activation, narrow});
    pass.linear(narrow, down_.into(pass.update(junction_)));
  }

 private:
  LayerInputPlan plan_;
  const Weight* table_;
  Projection embedding_;
  const float* norm_;
  Projection gate_;
  Projection down_;
  Junction junction_;
};

class StreamScaleSublayer final : public Sublayer {
 public:
  explicit StreamScaleSublayer(const float* scale) : scale_(scale) {}

  int64_t scratch_bytes(DType /*type*/) const override { return 0; }

  void run(Pass& pass) const override {
    const Residual::Update update = pass.residual.take_update();
    pass.backend.add_update(
        {pass.residual.streams(pass.rows().query), update.rows, update.norm, pass.plan.norm_epsilon, scale_});
  }

 private:
  const float* scale_;
};

}  // namespace

Loaded load_sublayer(const Loading& at, const LayerInputPlan& plan) {
  return std::make_shared<LayerInputSublayer>(at.load, plan, at.prefix + "layer_input.");
}

Loaded load_sublayer(const Loading& at, const StreamScalePlan& /*plan*/) {
  return std::make_shared<StreamScaleSublayer>(at.load.vector(at.prefix + "stream_scale"));
}

}  // namespace hysparse
