#include "plan/cost.h"

namespace hysparse {

void NgramPlan::add_tensors(Site site, const TensorTable& table) const {
  const int hidden = site.plan.hidden;
  table.root().add("model.ngrams.weight", TensorRole::embedding, {table_rows(), dim});
  table.junction(site, kMixerJunction);
  const TensorTable own = table.under("ngrams.");
  own.projection("k", {hidden, lookups() * dim});
  own.projection("v", {hidden, lookups() * dim});
  own.norm("k_norm", hidden);
  own.add("convolution", TensorRole::vector, {1, hidden * taps});
}

void NgramPlan::add_demand(Site site, Demand& demand) const {
  demand.need_window(site.layer, demand.layers[site.layer].query, window());
}

void NgramPlan::add_cost(Site site, std::vector<LayerCost>& layers) const {
  layers[site.layer].multiplies.window += 2.0 * site.plan.hidden * lookups() * dim;
  layers[site.layer].reads.push_back({1.0 * site.plan.hidden, site.plan.hidden, taps});
}

}  // namespace hysparse
