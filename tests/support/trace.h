#pragma once

#include <set>
#include <vector>

#include "plan/demand.h"

namespace hysparse::test {

// The positions that each layer and each cache must compute.
struct Trace {
  std::vector<std::set<int>> inputs, queries, entries;
};

// Follows every dependency of the goal, one row at a time, by brute force.
class Tracer {
 public:
  Tracer(const Plan& plan, const Goal& goal) : plan_(plan), goal_(goal) {
    trace.inputs.resize(plan.layers.size());
    trace.queries.resize(plan.layers.size());
    trace.entries.resize(plan.caches.size());
    for (int position = goal.outputs_from; position < goal.end; ++position)
      need_query(plan.layer_count() - 1, position);
    for (int cache = 0; cache < std::ssize(plan.caches); ++cache) {
      for (int position = goal.entries_from; plan.caches[cache].grows() && position < goal.end; ++position)
        need_entry(cache, position);
    }
  }

  Trace trace;

 private:
  void need_input(int layer, int position) {
    if (trace.inputs[layer].insert(position).second && layer > 0) need_query(layer - 1, position);
  }

  void need_entry(int cache, int position) {
    if (position < (plan_.caches[cache].grows() ? goal_.entries_from : goal_.resume)) return;
    if (trace.entries[cache].insert(position).second) need_input(plan_.caches[cache].source, position);
  }

  void need_query(int layer, int position) {
    if (!trace.queries[layer].insert(position).second) return;
    need_input(layer, position);
    for (const ReadPlan& read : plan_.layers[layer].reads()) {
      const CachePlan& cache = plan_.caches[read.cache];
      for (int key = position; key >= 0 && (cache.grows() || position - key < cache.window); --key)
        need_entry(read.cache, key);
    }
  }

  const Plan& plan_;
  Goal goal_;
};

}  // namespace hysparse::test
