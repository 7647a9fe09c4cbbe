#include "model/sublayers/mixer.h"

namespace hysparse {
namespace {

class NgramSublayer final : public Mixer {
 public:
  NgramSublayer(const Loading& at, const NgramPlan& plan)
      : Mixer(at),
        plan_(plan),
        hidden_(at.site.plan.hidden),
        table_(at.load.matrix("model.ngrams.weight", WeightUse::table)),
        convolution_(at.load.vector(at.prefix + "ngrams.convolution")) {
    at.weights.caches[plan.cache] = {.key = at.load.projection(at.prefix + "ngrams.k"),
                                     .value = at.load.projection(at.prefix + "ngrams.v")};
  }

 private:
  int width() const { return plan_.lookups() * plan_.dim; }

  int64_t own_scratch_bytes(DType type) const override {
    return bytes_of(type, 2 * hidden_ + width()) + bytes_of(DType::f32, width());
  }

  void mix(Pass& pass, const Rows& input) const override {
    Backend& backend = pass.backend;
    std::vector<Product> products;
    RotateStore store = prepare_store(pass, plan_.cache, products);
    const int rows = store.keys.input.rows;
    if (rows == 0) return;

    const Rows looked_up = pass.scratch.take(rows, width(), DType::f32);
    const Rows joined = pass.scratch.take(rows, width());
    backend.embed(
        {table_, pass.step.lookups, 1, {looked_up.data, DType::f32, rows * plan_.lookups(), plan_.dim}});
    backend.add_update({.sums = looked_up, .copy = joined});
    pass.linear(joined, products);
    backend.gate_by_match({input.slice(0, rows), store.keys.input, store.values.input, store.epsilon});
    // The window keeps the gated values twice: normalised, as its keys, and as they are.
    store.keys.input = store.values.input;
    backend.rotate_store(store);
    if (pass.rows().query == 0) return;
    backend.convolve({pass.step.spans_of(pass.rows().query), store.cache, convolution_, plan_.taps,
                      plan_.orders.back(), output(pass)});
  }

  NgramPlan plan_;
  int hidden_;
  const Weight* table_;
  const float* convolution_;
};

}  // namespace

Loaded load_sublayer(const Loading& at, const NgramPlan& plan) {
  return std::make_shared<NgramSublayer>(at, plan);
}

}  // namespace hysparse
