#include "scheduler/passes.h"

#include <algorithm>

namespace hysparse {

std::deque<Demand> plan_passes(const Plan& plan, Prefill schedule, const std::vector<bool>& known,
                               int32_t outputs_from, std::span<const int32_t> snapshots, bool spliced,
                               Tiles tiles) {
  const auto demand_for = [&](Goal goal) {
    goal.tiles = tiles;
    const int32_t first = std::min(goal.entries_from, goal.outputs_from);
    // Exact windows reach back by the sum of all layers' windows, which can be most of a context.
    if (spliced && plan.recurrent.empty()) goal.resume = std::max(0, first - longest_window(plan));
    for (const int32_t position : snapshots) {
      if (position <= first) goal.resume = std::max(goal.resume, position);
    }
    return demand_of(plan, schedule, goal);
  };
  const auto length = static_cast<int32_t>(known.size());
  std::deque<Demand> passes{demand_for({0, length, outputs_from, length})};
  for (int32_t end = length, begin = 0; end > 0; end = begin) {
    begin = end - 1;
    while (begin > 0 && known[begin - 1] == known[begin]) --begin;
    if (known[begin]) continue;
    // A gap that reaches the rows of the next pass joins it.
    const Goal next = passes.front().goal;
    if (end >= passes.front().start()) {
      passes.front() = demand_for({0, begin, next.outputs_from, next.end});
    } else {
      passes.push_front(demand_for({0, begin, end, end}));
    }
  }
  // A plan without growing caches has no entries to compute.
  std::erase_if(passes, [](const Demand& pass) { return pass.start() == pass.goal.end; });
  return passes;
}

}  // namespace hysparse
