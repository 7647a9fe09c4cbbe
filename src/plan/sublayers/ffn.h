#pragma once

#include "plan/sublayers/common.h"

namespace hysparse {

// relu_squared has no gate: GatedWeights::gate_up is then the up projection alone.
// clamped_swiglu is g σ(kSwigluSlope g) (u + 1), with g at most kSwigluLimit and u within plus or minus that.
enum class Activation { silu, gelu_tanh, relu_squared, clamped_swiglu };
constexpr float kSwigluSlope = 1.702F;
constexpr float kSwigluLimit = 7;

enum class RouterScore { sigmoid, softmax };
// What the router's bias is added to: the scores or the logits, only to rank them, or the logits for good.
enum class RouterBias { ranked_scores, ranked_logits, logits };

struct RoutingPlan {
  int experts = 0;
  int chosen = 0;
  RouterScore score = RouterScore::sigmoid;
  bool normalize = true;  // the chosen experts' weights sum to one...
  float scale = 1;        // ...and are then multiplied by this
  RouterBias bias = RouterBias::ranked_scores;
};

// How the dense FFN's output and the experts' make one update.
enum class Joining {
  sum,
  gated,  // the dense one is first scaled by the sigmoid of a projection
  // Either has a norm before and after it, the router a norm too, and each expert a scale.
  normalised,
};

// A gated FFN that every token takes, routed experts, or both.
struct FfnPlan {
  Activation activation = Activation::silu;
  int dense_width = 0;
  int expert_width = 0;
  RoutingPlan routing;
  Joining joining = Joining::sum;
  bool expert_biases = false;

  bool gated() const { return activation != Activation::relu_squared; }
  bool routed() const { return routing.experts > 0; }

  void add_tensors(Site site, const TensorTable& table) const;
  static void add_demand(Site /*site*/, Demand& /*demand*/) {}
  void add_cost(Site site, std::vector<LayerCost>& layers) const;
};

}  // namespace hysparse
