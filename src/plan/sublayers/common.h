// Every kind of sublayer has `add_tensors`, `add_demand` and `add_cost`. Loading, demand and cost fold them.
#pragma once

#include <vector>

namespace hysparse {

struct Plan;
struct Demand;
struct TensorTable;
struct LayerCost;

// Where a sublayer stands.
struct Site {
  const Plan& plan;
  int layer = 0;
};

}  // namespace hysparse
