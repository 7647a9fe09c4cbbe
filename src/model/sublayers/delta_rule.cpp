#include "model/sublayers/mixer.h"

namespace hysparse {
namespace {

class DeltaRuleSublayer final : public Mixer {
 public:
  DeltaRuleSublayer(const Loading& at, const DeltaRulePlan& plan, const std::string& prefix)
      : Mixer(at),
        inputs_(at.load.linear(prefix + "in_proj_qkv.weight")),
        gates_(at.load.linear(prefix + "in_proj_z.weight")),
        rates_(at.load.matrix(prefix + "in_proj_b.weight", WeightUse::product, prefix + "in_proj_a.weight")),
        output_(at.load.projection(prefix + "out")),
        op_{.shape = plan,
            .convolution = at.load.vector(prefix + "conv1d.weight"),
            .log_rates = at.load.vector(prefix + "A_log"),
            .step_biases = at.load.vector(prefix + "dt_bias"),
            .norm = at.load.vector(prefix + "norm.weight"),
            .epsilon = at.site.plan.norm_epsilon} {}

 private:
  int64_t own_scratch_bytes(DType type) const override {
    const DeltaRulePlan& shape = op_.shape;
    return bytes_of(type, shape.channels() + 2 * shape.value_width()) +
           bytes_of(DType::f32, int64_t{2} * shape.value_heads);
  }

  void mix(Pass& pass, const Rows& input) const override {
    DeltaRule op = op_;
    const int outputs = pass.rows().query;
    op.scans = pass.step.all_scans();
    op.states = pass.storage.states().view(op.shape.state);
    op.inputs = pass.scratch.take(input.rows, op.shape.channels());
    op.rates = pass.scratch.take(input.rows, 2 * op.shape.value_heads, DType::f32);
    op.gates = pass.scratch.take(outputs, op.shape.value_width());
    op.output = pass.scratch.take(outputs, op.shape.value_width());
    std::vector<Product> products{{inputs_, nullptr, op.inputs}, {rates_, nullptr, op.rates}};
    if (outputs > 0) products.push_back({gates_, nullptr, op.gates});
    pass.linear(input, products);
    pass.backend.delta_rule(op);
    if (outputs > 0) pass.linear(op.output, output_.into(output(pass)));
  }

  const Weight* inputs_;
  const Weight* gates_;
  const Weight* rates_;
  Projection output_;
  DeltaRule op_;  // as far as all steps share it
};

}  // namespace

Loaded load_sublayer(const Loading& at, const DeltaRulePlan& plan) {
  return std::make_shared<DeltaRuleSublayer>(at, plan, at.prefix + "linear_attn.");
}

}  // namespace hysparse
