#include "plan/cost.h"

namespace hysparse {

void FfnPlan::add_tensors(Site site, const TensorTable& table) const {
  const int hidden = site.plan.hidden;
  table.junction(site, kFfnJunction);
  const TensorTable mlp = table.under("mlp.");
  if (dense_width > 0) {
    const TensorTable dense = mlp.under(routed() ? "shared_expert." : "");
    if (gated()) dense.projection("gate", {dense_width, hidden});
    dense.projection("up", {dense_width, hidden});
    dense.projection("down", {hidden, dense_width});
  }
  if (!routed()) return;
  const int experts = routing.experts;
  mlp.add("gate.weight", TensorRole::control, {experts, hidden});
  mlp.add("gate.e_score_correction_bias", TensorRole::vector, {1, experts}).optional = true;
  mlp.add("experts.gate_up_proj", TensorRole::experts, {(gated() ? 2 : 1) * expert_width, hidden, experts})
      .chosen = routing.chosen;
  mlp.add("experts.down_proj", TensorRole::experts, {hidden, expert_width, experts}).chosen = routing.chosen;
  if (expert_biases) {
    mlp.add("experts.gate_up_proj_bias", TensorRole::vector, {experts, 2 * expert_width});
    mlp.add("experts.down_proj_bias", TensorRole::vector, {experts, hidden});
  }
  if (joining == Joining::gated) mlp.add("shared_expert_gate.weight", TensorRole::control, {1, hidden});
  if (joining != Joining::normalised) return;
  for (const char* name : {"router_norm", "experts_norm", "dense_output_norm", "experts_output_norm"})
    mlp.norm(name, hidden);
  mlp.add("expert_scales", TensorRole::norm, {1, experts});
}

void FfnPlan::add_cost(Site site, std::vector<LayerCost>& layers) const {
  layers[site.layer].multiplies.query +=
      ((gated() ? 3.0 : 2.0) * (dense_width + routing.chosen * expert_width) + routing.experts) *
      site.plan.hidden;
}

}  // namespace hysparse
