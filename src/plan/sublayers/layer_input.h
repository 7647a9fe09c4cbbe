#pragma once

#include "plan/sublayers/ffn.h"

namespace hysparse {

// Gates a vector that the token has for this layer: a row of a table plus a projection of its embedding.
// Either every layer has one, or none.
struct LayerInputPlan {
  int width = 0;
  float table_scale = 1;
  Activation activation = Activation::silu;

  void add_tensors(Site site, const TensorTable& table) const;
  static void add_demand(Site /*site*/, Demand& /*demand*/) {}
  void add_cost(Site site, std::vector<LayerCost>& layers) const;
};

// Multiplies the stream by a stored number. The sublayer before it must normalise its output.
struct StreamScalePlan {
  static void add_tensors(Site site, const TensorTable& table);
  static void add_demand(Site /*site*/, Demand& /*demand*/) {}
  static void add_cost(Site /*site*/, std::vector<LayerCost>& /*layers*/) {}
};

}  // namespace hysparse
