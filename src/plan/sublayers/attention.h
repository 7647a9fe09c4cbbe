#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "plan/state.h"
#include "plan/sublayers/common.h"

namespace hysparse {

enum class Gate { none, head, element };

// One softmax over one cache. A layer adds up its reads before the output projection.
struct ReadPlan {
  int cache = 0;               // index into Plan::caches; it may belong to an earlier layer
  bool sparse = false;         // only the tokens of the latest selection
  int rotation = kNoRotation;  // of the queries
  bool sink = false;
  Gate gate = Gate::none;
  bool gate_bias = false;
  bool squared = false;  // ReLU² in place of the exponential; see Attend
};

// Each row and KV head takes its best `tokens / block` blocks, and always its last `recent` tokens.
struct SelectionPlan {
  int tokens = 0;
  int block = 1;
  int recent = 0;

  int capacity() const { return tokens + recent; }
};

constexpr int kPooledBlock = 32;  // keys that a pooled selection takes or leaves together

// Of a pooled list that serves so many rows. Its recent keys begin where a block does.
constexpr int pooled_capacity(const SelectionPlan& plan, int rows) {
  return std::max(kPooledBlock, plan.tokens) + plan.recent + kPooledBlock + rows;
}

// Selects without attending, for all KV heads at once. See the operation Index.
struct IndexPlan {
  int heads = 0;    // the first query heads, which score the first KV head's keys
  int tokens = 0;   // the best ones of the pool...
  int leading = 0;  // ...besides the first positions...
  int recent = 0;   // ...and the last
  int group = 0;    // consecutive positions that enter the pool together
  int pool_groups = 0;
  bool fills_pool = false;  // else it takes that of the latest layer that did

  constexpr int capacity() const { return tokens + leading + recent; }
  constexpr int pool_tokens() const { return pool_groups * group; }
};

struct AttentionPlan {
  int heads = 0;  // consecutive ones share a KV head
  bool query_bias = false;
  bool query_norm = false;
  bool output_bias = false;
  float score_scale = 0;
  std::vector<ReadPlan> reads;
  std::optional<SelectionPlan> selection;  // made by the first read, for the sparse reads that follow
  std::optional<IndexPlan> index;          // makes one before the first read, which is sparse

  const CachePlan& cache(const Plan& plan) const;  // of the first read
  // The most tokens in the selection that it makes.
  int selected() const { return selection ? selection->capacity() : index ? index->capacity() : 0; }
  int gate_width(const Plan& plan, const ReadPlan& read) const;

  void add_tensors(Site site, const TensorTable& table) const;
  void add_demand(Site site, Demand& demand) const;
  void add_cost(Site site, std::vector<LayerCost>& layers) const;
};

}  // namespace hysparse
