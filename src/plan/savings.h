// What a policy saves for certain. Methods that decide by a token's own state count for nothing: dynamic
// depth, settled heads, thresholds and the experts' mass.
#pragma once

#include <span>

#include "plan/cost.h"

namespace hysparse {

// Of the weights that one token reads in a layer.
struct LayerBytes {
  int64_t all = 0;
  int64_t entries = 0;  // those that make keys and values
  int64_t gate = 0;     // of the FFN that every token takes
  int64_t up_and_down = 0;

  void add(const TensorSpec& tensor, int64_t bytes);
};

class Savings {
 public:
  // The plan and the policy must outlive it.
  Savings(const Plan& plan, const Policy& policy, int32_t context);

  double prefill_flops(std::span<const LayerCost> layers, const Demand& demand) const;
  int64_t cache_elements() const;
  // For one more token.
  int64_t elements_read(int layer, const LayerCost::Read& read) const;
  int64_t unread_bytes(int layer, const LayerBytes& bytes) const;

 private:
  bool is_left_out(int layer) const { return policy_.depth && layer >= policy_.depth->max_layers; }
  int frozen_heads(int layer) const;
  int kv_heads(int layer) const { return plan_.cache_of(plan_.layers[layer]).heads; }

  const Plan& plan_;
  const Policy& policy_;
  int32_t context_;
  int64_t window_ = 0;      // the keys that a frozen head reads
  double unread_keys_ = 0;  // by all the tiles of one layer, less what choosing reads
};

}  // namespace hysparse
