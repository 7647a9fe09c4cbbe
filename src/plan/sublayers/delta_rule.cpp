#include "plan/cost.h"

namespace hysparse {

void DeltaRulePlan::add_tensors(Site site, const TensorTable& table) const {
  const int hidden = site.plan.hidden;
  table.junction(site, kMixerJunction);
  const TensorTable own = table.under("linear_attn.");
  own.add("in_proj_qkv.weight", TensorRole::dense, {channels(), hidden});
  own.add("in_proj_z.weight", TensorRole::dense, {value_width(), hidden});
  own.add("in_proj_b.weight", TensorRole::control, {value_heads, hidden});
  own.add("in_proj_a.weight", TensorRole::control, {value_heads, hidden});
  own.add("conv1d.weight", TensorRole::vector, {taps, channels()});
  own.add("A_log", TensorRole::vector, {1, value_heads});
  own.add("dt_bias", TensorRole::vector, {1, value_heads});
  own.norm("norm", value_dim);
  own.projection("out", {hidden, value_width()});
}

// The state takes in every row since it was last at hand, wanted or not, so a snapshot can be made at any.
void DeltaRulePlan::add_demand(Site site, Demand& demand) {
  demand.layers[site.layer].window = demand.goal.resume;
}

void DeltaRulePlan::add_cost(Site site, std::vector<LayerCost>& layers) const {
  const double hidden = site.plan.hidden;
  Stages<double>& multiplies = layers[site.layer].multiplies;
  // The matrix is read by the key, written, and read by the query.
  multiplies.window += (channels() + 2 * value_heads) * hidden + 3 * static_cast<double>(matrix_elements());
  multiplies.query += 2 * value_width() * hidden;
}

}  // namespace hysparse
