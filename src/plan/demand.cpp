#include "plan/demand.h"

#include <algorithm>
#include <limits>

namespace hysparse {
namespace {

// The layers that a schedule runs on every new row, needed or not.
int unconditional_layers(const Plan& plan, Prefill schedule) {
  if (schedule == Prefill::demand) return 0;
  int count = plan.layer_count();
  for (int layer = 0; schedule == Prefill::exit && layer < count; ++layer) {
    // The self-decoder ends at the first layer with a dense read of a cache that an earlier input feeds.
    const auto* attention = plan.layers[layer].find<AttentionPlan>();
    if (attention != nullptr && !attention->reads.front().sparse && attention->cache(plan).source < layer)
      count = layer;
  }
  return count;
}

}  // namespace

void Demand::need_window(int source, int32_t reader, int window) {
  if (window == 0 || reader == goal.end) return;
  layers[source].window = std::min(layers[source].window, std::max(goal.resume, reader - window + 1));
}

Demand demand_of(const Plan& plan, Prefill schedule, const Goal& goal) {
  Demand demand{goal, std::vector<Stages<int32_t>>(plan.layers.size(), {goal.end, goal.end, goal.end})};
  for (const CachePlan& cache : plan.caches) {
    if (cache.grows()) demand.layers[cache.source].input = goal.entries_from;
  }
  const int unconditional = unconditional_layers(plan, schedule);
  const auto whole = [&](int32_t first) {
    return first < goal.end ? std::max(goal.resume, goal.tiles.start_of(first)) : first;
  };
  int32_t needed = goal.outputs_from;
  for (int index = plan.layer_count() - 1; index >= 0; --index) {
    Stages<int32_t>& layer = demand.layers[index];
    layer.query = whole(index < unconditional ? std::min(needed, goal.entries_from) : needed);
    plan.for_each_sublayer(index,
                           [&](Site site, const auto& sublayer) { sublayer.add_demand(site, demand); });
    layer.window = whole(std::min(layer.window, layer.query));
    layer.input = whole(std::min(layer.input, layer.window));
    needed = layer.input;
  }
  return demand;
}

std::optional<int32_t> entry_reach(const Plan& plan) {
  // With no entries, any token would seem to match any other context.
  if (std::ranges::none_of(plan.caches, &CachePlan::grows) || !plan.recurrent.empty()) return std::nullopt;
  for (const CachePlan& cache : plan.caches) {
    if (cache.grows() && cache.key.rotation != kNoRotation) return std::nullopt;
  }
  constexpr int32_t kFar = std::numeric_limits<int32_t>::max() - 1;
  const Demand demand = demand_of(plan, Prefill::demand, {0, kFar, kFar + 1, kFar + 1});
  for (int layer = 0; layer < plan.layer_count() && demand.layers[layer].query <= kFar; ++layer) {
    for (const ReadPlan& read : plan.layers[layer].reads()) {
      const CachePlan& cache = plan.caches[read.cache];
      // Equal rotations of queries and keys leave only the distance between them.
      if (cache.grows() || cache.key.rotation != read.rotation) return std::nullopt;
    }
  }
  const auto* ngrams = plan.find<NgramPlan>();
  return kFar - std::min(kFar, demand.start()) + (ngrams != nullptr ? ngrams->reach() : 0);
}

int longest_window(const Plan& plan) {
  int longest = 0;
  for (const CachePlan& cache : plan.caches) longest = std::max({longest, cache.window, cache.recent});
  return longest;
}

int window_slack(const Plan& plan) {
  return std::ranges::all_of(plan.caches, &CachePlan::grows) ? longest_window(plan) : 0;
}

}  // namespace hysparse
