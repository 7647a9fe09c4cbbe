#include "plan/cost.h"

namespace hysparse {
namespace {

void add_cache_tensors(const TensorTable& table, const Plan& plan, const CachePlan& cache) {
  if (cache.bridged()) table.input(plan, "kv_norm", "kv_query");
  for (const auto& [name, head] : {std::pair<std::string, HeadPlan>{"k", cache.key}, {"v", cache.value}}) {
    if (name == "k" || !cache.one_projection)
      table.projection(name, {cache.heads * head.dim, plan.hidden}, head.bias);
    if (head.norm) table.norm(name + "_norm", head.dim);
  }
}

int latest_selection(Site site) {
  for (int layer = site.layer; layer >= 0; --layer) {
    const auto* attention = site.plan.layers[layer].find<AttentionPlan>();
    if (attention != nullptr && attention->selected() > 0) return attention->selected();
  }
  return 0;
}

void add_index_cost(const IndexPlan& index, int dim, LayerCost& cost) {
  const double multiplies = 1.0 * index.heads * dim;
  cost.reads.push_back({multiplies, dim, index.pool_tokens()});
  if (index.fills_pool) cost.reads.push_back({multiplies / index.group, dim, kAllKeys});
}

}  // namespace

const CachePlan& AttentionPlan::cache(const Plan& plan) const { return plan.caches[reads.front().cache]; }

int AttentionPlan::gate_width(const Plan& plan, const ReadPlan& read) const {
  if (read.gate == Gate::none) return 0;
  return heads * (read.gate == Gate::element ? plan.caches[read.cache].value.dim : 1);
}

void AttentionPlan::add_tensors(Site site, const TensorTable& table) const {
  const Plan& plan = site.plan;
  table.junction(site, kMixerJunction);
  const TensorTable own = table.under("self_attn.");
  const int output_width = heads * cache(plan).value.dim;
  own.projection("q", {heads * cache(plan).key.dim, plan.hidden}, query_bias);
  if (query_norm) own.norm("q_norm", cache(plan).key.dim);
  own.projection("o", {plan.hidden, output_width}, output_bias);
  for (const ReadPlan& read : reads) {
    const TensorTable of_read = own.under(&read == &reads.front() ? "" : "window_");
    if (read.sink) of_read.add("sinks", TensorRole::vector, {1, heads});
    if (read.gate == Gate::head) of_read.add("gate_proj.weight", TensorRole::control, {heads, plan.hidden});
    if (read.gate == Gate::element) of_read.projection("gate", {output_width, plan.hidden});
    if (read.gate_bias) of_read.add("gate_proj.bias", TensorRole::vector, {1, gate_width(plan, read)});
    const CachePlan& cache = plan.caches[read.cache];
    if (cache.layer == site.layer) add_cache_tensors(own.under(cache.prefix), plan, cache);
  }
}

void AttentionPlan::add_demand(Site site, Demand& demand) const {
  const int32_t query = demand.layers[site.layer].query;
  for (const ReadPlan& read : reads) {
    const CachePlan& cache = site.plan.caches[read.cache];
    // Frozen heads' windows are made complete at every new entry, so that others can go on from any.
    const int32_t reader = cache.grows() ? std::min(query, demand.goal.entries_from) : query;
    demand.need_window(cache.source, reader, cache.grows() ? cache.recent : cache.window);
  }
}

void AttentionPlan::add_cost(Site site, std::vector<LayerCost>& layers) const {
  const Plan& plan = site.plan;
  LayerCost& cost = layers[site.layer];
  cost.multiplies.query += 1.0 * heads * (cache(plan).key.dim + cache(plan).value.dim) * plan.hidden;
  if (index) add_index_cost(*index, cache(plan).key.dim, cost);
  for (const ReadPlan& read : reads) {
    const CachePlan& cache = plan.caches[read.cache];
    cost.multiplies.query += 1.0 * gate_width(plan, read) * plan.hidden;
    const int64_t keys = read.sparse ? latest_selection(site) : cache.grows() ? kAllKeys : cache.window;
    cost.reads.push_back({1.0 * heads * (cache.key.dim + cache.value.dim), cache.entry_elements(), keys});
    if (cache.layer != site.layer) continue;
    Stages<double>& source = layers[cache.source].multiplies;
    (cache.grows() ? source.input : source.window) +=
        1.0 * (cache.one_projection ? cache.heads * cache.key.dim : cache.entry_elements()) * plan.hidden;
  }
}

}  // namespace hysparse
