#pragma once

#include <vector>

#include "plan/sublayers/common.h"

namespace hysparse {

// A table with rows for the hashes of the n-grams that end at each token. Keys and values are projected from
// the rows, and the values are gated by how the keys match the input, and convolved. A plan has at most one.
struct NgramPlan {
  std::vector<int> orders;  // ascending
  int heads = 0;            // rows that each order looks up...
  int page_heads = 0;       // ...this many on one page
  int pages = 0;            // of each order
  int page_rows = 0;
  int dim = 0;
  int taps = 0;   // of the convolution, which are the longest order apart
  int cache = 0;  // the window that holds the convolution's inputs

  int lookups() const { return static_cast<int>(orders.size()) * heads; }
  int table_rows() const { return static_cast<int>(orders.size()) * pages * page_rows; }
  int reach() const { return orders.back() - 1; }
  int window() const { return (taps - 1) * orders.back() + 1; }

  void add_tensors(Site site, const TensorTable& table) const;
  void add_demand(Site site, Demand& demand) const;
  void add_cost(Site site, std::vector<LayerCost>& layers) const;
};

}  // namespace hysparse
