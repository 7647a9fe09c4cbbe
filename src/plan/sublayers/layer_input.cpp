#include "plan/cost.h"

namespace hysparse {

void LayerInputPlan::add_tensors(Site site, const TensorTable& table) const {
  const Plan& plan = site.plan;
  if (site.layer == 0) {
    table.root().add("model.layer_inputs.weight", TensorRole::embedding,
                     {plan.vocab_size * plan.layer_count(), width});
  }
  const TensorTable own = table.under("layer_input.");
  own.add("embedding_proj.weight", TensorRole::control, {width, plan.hidden});
  own.norm("norm", width);
  own.projection("gate", {width, plan.hidden});
  own.projection("down", {plan.hidden, width});
  own.norm("output_norm", plan.hidden);
}

void LayerInputPlan::add_cost(Site site, std::vector<LayerCost>& layers) const {
  layers[site.layer].multiplies.query += 3.0 * width * site.plan.hidden;
}

void StreamScalePlan::add_tensors(Site /*site*/, const TensorTable& table) {
  table.add("stream_scale", TensorRole::norm, {1, 1});
}

}  // namespace hysparse
