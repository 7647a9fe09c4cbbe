// HySparse2, HySparse and Hybrid SWA.
#include <algorithm>

#include "checkpoint/families/common.h"
#include "checkpoint/families/families.h"
#include "checkpoint/rope.h"

namespace hysparse {
namespace {

enum class LayerType { sliding, full, sparse };
enum class Local { forced, gated, none };

int rotary_dim(const Json& config) {
  const Json key = config["rotary_dim"];
  const auto dim = static_cast<int>(key.integer(0, read_attention(config).key_dim));
  if (dim % 2 != 0) key.refuse("must be even, not ", dim);
  return dim;
}

Attention window_attention(const Json& config, Plan& plan) {
  Attention attention = read_attention(config);
  attention.window = config["sliding_window"].size();
  if (const int dim = rotary_dim(config); dim > 0) {
    attention.rotation = add_rotation(plan, plain_rotation(config["rope_theta"].positive(), dim));
  }
  return attention;
}

Attention global_attention(const Json& config, Plan& plan) {
  Attention attention = read_attention(config);
  const Json theta = config["global_rope_theta"];
  if (theta && rotary_dim(config) > 0) {
    attention.rotation = add_rotation(
        plan, global_rotation(config.with("rope_theta", theta), rotary_dim(config), theta.positive()));
  } else if (config["rope_scaling"]) {
    config["rope_scaling"].refuse("has nothing to scale: this model's full layers do not rotate");
  }
  return attention;
}

FfnPlan ffn_of(const Json& config, int layer) {
  if (layer < config["first_k_dense_replace"].count_or(0)) return dense_ffn(config);
  FfnPlan ffn = routed_ffn(config, config["num_experts"]);
  ffn.dense_width = config["shared_expert_intermediate_size"].count_or(0);
  return ffn;
}

void add_sinks_and_gates(const Json& config, AttentionPlan& layer) {
  for (ReadPlan& read : layer.reads) {
    read.sink = true;
    read.gate = config["attention_gate"].choice({"head", "element"}) == 0 ? Gate::head : Gate::element;
  }
}

void add_sparse_layer(const Json& config, Plan& plan, int full_layer, const FfnPlan& ffn) {
  const auto local = static_cast<Local>(config["sparse_local"].choice({"forced", "gated", "none"}));
  const SelectionPlan selection{.tokens = config["sparse_top_k"].size(),
                                .block = config["sparse_block_size"].size_or(1),
                                .recent = local == Local::forced ? config["sliding_window"].size() : 0};
  if (selection.tokens % selection.block != 0) {
    config["sparse_top_k"].refuse("must be a multiple of sparse_block_size, ", selection.block);
  }
  plan.layers[full_layer].attention().selection = selection;

  std::vector<ReadPlan> reads = plan.layers[full_layer].attention().reads;
  reads.front().sparse = true;
  if (local == Local::gated) {
    const Attention window = window_attention(config, plan);
    reads.push_back({.cache = add_cache(plan, window), .rotation = window.rotation});
  }
  AttentionPlan& layer = add_layer(plan, read_attention(config), ffn, reads.front().cache);
  layer.reads = reads;
  add_sinks_and_gates(config, layer);
}

void add_bridges(const Json& bridges, Plan& plan) {
  for (const std::string& name : bridges.keys()) {
    const auto cache = std::ranges::find_if(plan.caches, [&](const CachePlan& candidate) {
      return candidate.grows() && std::to_string(candidate.layer) == name;
    });
    if (cache == plan.caches.end()) bridges[name].refuse("does not name a full_attention layer");
    cache->source = static_cast<int>(bridges[name].integer(0, kMostLayers));
    if (cache->source >= cache->layer) bridges[name].refuse("must be an earlier layer, not ", cache->source);
  }
}

void add_drafter(const Json& config, Plan& plan) {
  const auto source = static_cast<int>(config["mtp_boundary"].integer(0, plan.layer_count() - 1));
  Plan drafter = start_plan(config);
  Attention attention = window_attention(config, drafter);
  attention.window = std::min(attention.window, kLongestDraftWindow);
  const FfnPlan ffn{.dense_width = config["mtp_intermediate_size"].size()};
  add_sinks_and_gates(config, add_layer(drafter, attention, ffn));
  plan.drafter = {std::make_shared<Plan>(std::move(drafter)), source};
}

}  // namespace

Plan translate_hysparse(const Json& config) {
  constexpr int kMostStreams = 64;
  Plan plan = start_plan(config);
  plan.streams = config["residual_streams"].size_or(1, kMostStreams);
  const std::vector<Json> types = config["layer_types"].items();
  if (types.empty() || types.size() > kMostLayers) {
    config["layer_types"].refuse("must list from 1 to ", kMostLayers, " layers");
  }
  int full_layer = -1;
  for (const Json& type : types) {
    const FfnPlan ffn = ffn_of(config, plan.layer_count());
    switch (
        static_cast<LayerType>(type.choice({"sliding_attention", "full_attention", "sparse_attention"}))) {
      case LayerType::sliding:
        add_sinks_and_gates(config, add_layer(plan, window_attention(config, plan), ffn));
        break;
      case LayerType::full:
        full_layer = plan.layer_count();
        add_layer(plan, global_attention(config, plan), ffn);
        break;
      case LayerType::sparse:
        if (full_layer < 0) type.refuse("is sparse_attention, which needs a full_attention layer before it");
        add_sparse_layer(config, plan, full_layer, ffn);
    }
  }
  add_bridges(config["kv_bridge"], plan);
  if (config["mtp_boundary"]) add_drafter(config, plan);
  return plan;
}

}  // namespace hysparse
