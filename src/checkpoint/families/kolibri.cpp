// Kolibri 1.1: window layers, and between them unrotated layers that share caches and select with an index.
#include <algorithm>
#include <array>

#include "checkpoint/families/common.h"
#include "checkpoint/families/families.h"
#include "checkpoint/rope.h"

namespace hysparse {
namespace {

// Counted among the indexed layers.
constexpr std::array kUsualPoolFillers{0, 2, 3, 5};
constexpr std::array kUsualSources{0, 0, 0, 3, 4, 5, 5, 5, 5, 0};

bool lists_layer(const Json& layers, int layer) {
  return std::ranges::any_of(layers.items(),
                             [&](const Json& item) { return item.integer(0, kMostLayers) == layer; });
}

bool is_indexed(const Json& config, int layer) {
  if (!config["layer_types"]) return layer % 5 == 4;
  return per_layer(config, "layer_types")[layer].choice({"sliding_attention", "indexed_attention"}) == 1;
}

FfnPlan kolibri_ffn(const Json& config, int layer) {
  if (config["mlp_only_layers"] ? lists_layer(config["mlp_only_layers"], layer) : layer < 2)
    return dense_ffn(config.with("intermediate_size", config["mlp_only_intermediate_size"]));
  FfnPlan ffn = routed_ffn(config, config["num_local_experts"].or_else(config["num_experts"]));
  ffn.dense_width = config["shared_expert_intermediate_size"].size();
  ffn.routing.normalize = config["norm_topk_prob"].flag_or(false);
  ffn.routing.bias = RouterBias::ranked_logits;
  return ffn;
}

IndexPlan read_index(const Json& config, const Attention& attention) {
  if (attention.key_dim % kNvfp4Block != 0) config["head_dim"].refuse("must be a multiple of ", kNvfp4Block);
  const int group = config["index_compression"].size();
  if (config["index_pool_size"].size() % group != 0)
    config["index_pool_size"].refuse("must be a multiple of index_compression, ", group);
  return {.heads = config["index_num_heads"].size(attention.heads / attention.kv_heads),
          .tokens = config["index_topk"].size(),
          .leading = config["index_num_sink_tokens"].count_or(0),
          .recent = config["index_num_local_tokens"].size(),
          .group = group,
          .pool_groups = config["index_pool_size"].size() / group};
}

// `indexed` ends with this layer.
int source_layer(const Json& config, const std::vector<int>& indexed) {
  const Json key = config["kv_source_layers"];
  if (!key && indexed.size() > kUsualSources.size()) key.refuse("is missing");
  if (!key) return indexed[kUsualSources[indexed.size() - 1]];
  const int source = per_layer(config, "kv_source_layers")[indexed.back()].count_or(indexed.back());
  if (std::ranges::count(indexed, source) == 0) key.refuse("must name an earlier indexed_attention layer");
  return source;
}

void add_indexed_layer(const Json& config, Plan& plan, const Attention& attention,
                       const std::vector<int>& indexed) {
  const int layer = indexed.back();
  const int source = source_layer(config, indexed);
  const int cache = source == layer ? add_cache(plan, attention) : plan.layers[source].reads().front().cache;
  if (plan.caches[cache].layer != source)
    config["kv_source_layers"].refuse("names a layer with no keys of its own");
  plan.caches[cache].rounded = true;

  IndexPlan index = read_index(config, attention);
  index.fills_pool = config["index_layers"]
                         ? lists_layer(config["index_layers"], layer)
                         : std::ranges::count(kUsualPoolFillers, std::ssize(indexed) - 1) > 0;
  if (indexed.size() == 1 && !index.fills_pool)
    config["index_layers"].refuse("must have the first indexed layer");
  if (index.fills_pool && plan.caches[cache].unrounded == kNoCache) {
    plan.caches[cache].unrounded = static_cast<int>(plan.caches.size());
    plan.caches.push_back({.layer = source, .source = source, .heads = 1, .key = {attention.key_dim}});
  }
  AttentionPlan& mixer = add_layer(plan, attention, kolibri_ffn(config, layer), cache);
  mixer.index = index;
  mixer.reads.front().sparse = true;
}

}  // namespace

Plan translate_kolibri(const Json& config) {
  Plan plan = start_plan(config);
  Attention unrotated = read_attention(config);
  unrotated.norm = true;
  Attention sliding = unrotated;
  sliding.window = config["sliding_window"].size();
  sliding.rotation = add_rotation(plan, global_rotation(config, sliding.key_dim, 1e4));
  std::vector<int> indexed;
  for (int layer = 0; layer < layer_count(config); ++layer) {
    if (is_indexed(config, layer)) {
      indexed.push_back(layer);
      add_indexed_layer(config, plan, unrotated, indexed);
    } else {
      add_layer(plan, sliding, kolibri_ffn(config, layer));
    }
    plan.layers.back().output_norms = true;
  }
  return plan;
}

TensorSource locate_kolibri(const Json& /*config*/, const TensorSpec& tensor) {
  std::string name = replaced(tensor.name, "shared_expert.", "shared_experts.");
  name = replaced(name, "mlp.gate.e_score_correction_bias", "moe.router.expert_bias");
  return {replaced(replaced(name, "attn_output_norm", "post_attn_norm"), "mlp_output_norm", "post_ffn_norm")};
}

}  // namespace hysparse
