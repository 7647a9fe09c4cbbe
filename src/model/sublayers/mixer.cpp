#include "model/sublayers/mixer.h"

#include <algorithm>

namespace hysparse {

Mixer::Mixer(const Loading& at) : junction_(at.load.junction(at.prefix, kMixerJunction)) {
  const Plan& plan = at.site.plan;
  for (int index = 0; index < std::ssize(plan.caches); ++index) {
    const CachePlan& cache = plan.caches[index];
    if (!cache.bridged() || cache.source != at.site.layer) continue;
    bridged_.push_back(index);
    bridge_columns_ = std::max<int64_t>(bridge_columns_, 2 * plan.hidden + cache.entry_elements());
  }
}

int64_t Mixer::scratch_bytes(DType type) const {
  return std::max(own_scratch_bytes(type), bytes_of(type, bridge_columns_));
}

void Mixer::run(Pass& pass) const {
  const Scratch whole = pass.scratch;
  Rows unit;
  const Rows input = pass.read_input(junction_, pass.rows().input, !bridged_.empty(), unit);
  const Scratch rest = pass.scratch;
  for (const int cache : bridged_) {
    pass.scratch = rest;
    std::vector<Product> products;
    const RotateStore store = prepare_store(pass, cache, products);
    if (products.empty()) continue;
    const Rows bridged = pass.scratch.take(store.keys.input.rows, input.cols);
    pass.residual.read_again(pass.weights.caches[cache].bridge, unit.slice(0, bridged.rows), bridged);
    pass.linear(bridged, products);
    pass.backend.rotate_store(store);
  }
  pass.scratch = whole;
  mix(pass, input);
}

RotateStore prepare_store(Pass& pass, int cache, std::vector<Product>& products) {
  const CachePlan& plan = pass.plan.caches[cache];
  const CacheWeights& weights = pass.weights.caches[cache];
  const Step& step = pass.step;
  const int rows = plan.grows() ? step.rows[plan.source].input : step.rows[plan.source].window;
  if (rows == 0) return {};
  const auto heads = [&](const HeadPlan& head, const Projection& projection, bool projects) {
    if (projects) products.push_back(projection.into(pass.scratch.take(rows, plan.heads * head.dim)));
    return Heads{products.back().output, head.dim, projection.head_norm, pass.angles(head.rotation, rows)};
  };
  const CacheView& view = pass.storage.view(cache);
  return {.keys = heads(plan.key, weights.key, true),
          .values = heads(plan.value, weights.value, !plan.one_projection),
          .slots = plan.grows() ? step.growing_slots : step.window_slots,
          .cache = view,
          .epsilon = pass.plan.head_norm_epsilon(),
          .recent_slots = view.recent_head_pages != nullptr ? step.window_slots : nullptr};
}

}  // namespace hysparse
