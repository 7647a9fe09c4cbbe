#pragma once

#include "plan/sublayers/common.h"

#include <cstdint>

namespace hysparse {

// A Gated DeltaNet: each head keeps a matrix from keys to values. See the operation DeltaRule.
struct DeltaRulePlan {
  static constexpr int kWidestHead = 128;
  static constexpr int kMostTaps = 8;

  int key_heads = 0;
  int value_heads = 0;  // consecutive ones share a head of queries and keys
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;   // of the convolution
  int state = 0;  // index into Plan::recurrent

  constexpr int key_width() const { return key_heads * key_dim; }
  constexpr int value_width() const { return value_heads * value_dim; }
  constexpr int channels() const { return 2 * key_width() + value_width(); }
  // The state is [value head, key_dim, value_dim], and then the convolution's last inputs, oldest first.
  constexpr int64_t matrix_elements() const { return int64_t{value_width()} * key_dim; }
  constexpr int64_t state_elements() const { return matrix_elements() + int64_t{taps - 1} * channels(); }

  void add_tensors(Site site, const TensorTable& table) const;
  static void add_demand(Site site, Demand& demand);
  void add_cost(Site site, std::vector<LayerCost>& layers) const;
};

}  // namespace hysparse
