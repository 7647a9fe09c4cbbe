// Embla 1. Its n-gram memory is a layer of the plan, so the layers after it are numbered one higher.
#include <algorithm>
#include <cmath>
#include <limits>

#include "checkpoint/families/common.h"
#include "checkpoint/families/families.h"
#include "checkpoint/rope.h"

namespace hysparse {
namespace {

enum class EmblaLayerType { sliding, full, sparse };

EmblaLayerType embla_layer_type(const Json& config, int layer) {
  const Json type = per_layer(config, "layer_types")[layer];
  return static_cast<EmblaLayerType>(
      type.choice({"sliding_attention", "full_attention", "sparse_attention"}));
}

// It must come within the first block.
int layer_before_memory(const Json& config) {
  return static_cast<int>(
      config["engram_layer"].integer(0, std::min(config["attn_res_block"].size(), layer_count(config)) - 1));
}

NgramPlan read_ngrams(const Json& config) {
  constexpr int kMost = 64;
  config["engram_table"].choice({"sparse"});
  NgramPlan ngrams{.heads = config["engram_heads"].size(kMost),
                   .page_heads = config["engram_page_heads"].size(kMost),
                   .dim = config["engram_head_dim"].size(kWidestHead),
                   .taps = config["engram_conv"].size(kMost)};
  for (const Json& order : config["engram_orders"].items()) ngrams.orders.push_back(order.size(kMost));
  std::ranges::sort(ngrams.orders);
  if (ngrams.orders.empty() || ngrams.orders.size() > kMost)
    config["engram_orders"].refuse("must list from 1 to 64 orders");
  if (ngrams.heads % ngrams.page_heads != 0) config["engram_page_heads"].refuse("must divide engram_heads");
  // A page holds as many rows as fit in four bits, with a scale and a bias for each 64 values.
  ngrams.page_rows =
      config["engram_page_bytes"].size(1 << 16) / std::max(1, ngrams.dim / 2 + ngrams.dim / 64 * 4);
  if (ngrams.page_rows < std::max(2, ngrams.page_heads))
    config["engram_page_bytes"].refuse("holds too few rows");
  ngrams.pages =
      config["engram_pages"].size(INT32_MAX / ngrams.page_rows / static_cast<int>(ngrams.orders.size()));
  return ngrams;
}

FfnPlan embla_ffn(const Json& config, int layer) {
  const bool routed = per_layer(config, "mlp_layer_types")[layer].choice({"dense", "sparse"}) == 1;
  FfnPlan ffn = routed ? routed_ffn(config, config["num_experts"]) : dense_ffn(config);
  if (routed) ffn.dense_width = config["shared_expert_intermediate_size"].size();
  ffn.activation = Activation::relu_squared;
  return ffn;
}

void add_sliding_layer(const Json& config, Plan& plan, const FfnPlan& ffn) {
  Attention attention = read_attention(config, "sliding_");
  attention.norm = true;
  attention.window = config["sliding_window"].size();
  Rotation rotation = global_rotation(config, attention.key_dim, 1e4);
  for (double& frequency : rotation.frequencies) frequency = -frequency;  // it turns the other way
  attention.rotation = add_rotation(plan, rotation);
  add_layer(plan, attention, ffn);
}

Attention embla_global_attention(const Json& config) {
  Attention attention = read_attention(config);
  attention.norm = true;
  return attention;
}

void add_full_layer(const Json& config, Plan& plan, const FfnPlan& ffn, int layer) {
  ReadPlan& read = add_layer(plan, embla_global_attention(config), ffn).reads.front();
  read.squared = read.sink = true;
  const auto source = static_cast<int>(config["kv_sources"][std::to_string(layer)].integer(0, layer));
  plan.caches.back().source = source > layer_before_memory(config) ? source + 1 : source;
}

void add_embla_sparse_layer(const Json& config, Plan& plan, const FfnPlan& ffn) {
  const auto cache = std::find_if(plan.caches.rbegin(), plan.caches.rend(), std::mem_fn(&CachePlan::grows));
  if (cache == plan.caches.rend())
    config["layer_types"].refuse("needs a full_attention layer before a sparse one");
  AttentionPlan& full = plan.layers[cache->layer].attention();
  full.selection = {config["sparse_topk"].size(), 1, config["sparse_recent"].count_or(0)};
  add_layer(plan, embla_global_attention(config), ffn, full.reads.front().cache).reads.front().sparse = true;
}

void add_memory_layer(Plan& plan, NgramPlan ngrams) {
  ngrams.cache = add_cache(plan, {1, 1, plan.hidden, plan.hidden, ngrams.window()});
  plan.caches.back().key.norm = true;
  plan.layers.push_back({{std::move(ngrams)}});
}

TensorSource locate_memory(const std::string& name) {
  if (name.ends_with("k_norm.weight")) return {.offset = 1};
  if (name.ends_with("k_proj.weight")) return {"engram.w_k.weight"};
  if (name.ends_with("v_proj.weight")) return {"engram.w_v.weight"};
  return {name.ends_with("convolution") ? "engram.conv_weight" : "engram_res_query"};
}

std::string embla_name(const std::string& name) {
  static constexpr std::pair<std::string_view, std::string_view> kNames[]{
      {"attn_query", "attn_res_query"},
      {"mlp_query", "mlp_res_query"},
      {"self_attn.kv_query", "kv_res_query"},
      {"self_attn.q_proj", "attn.c_q"},
      {"self_attn.k_proj", "attn.c_k"},
      {"self_attn.v_proj", "attn.c_v"},
      {"self_attn.o_proj", "attn.c_proj"},
      {"self_attn.", "attn."},
      {"mlp.up_proj", "mlp.c_fc"},
      {"mlp.down_proj", "mlp.c_proj"},
      {"mlp.shared_expert.up_proj", "mlp.shared_fc"},
      {"mlp.shared_expert.down_proj", "mlp.shared_proj"},
      {"mlp.gate.weight", "mlp.router.weight"},
      {"mlp.gate.e_score_correction_bias", "mlp.expert_bias"},
      {"mlp.experts.gate_up_proj", "mlp.experts_fc"},
      {"mlp.experts.down_proj", "mlp.experts_proj"},
      {"model.embed_tokens", "transformer.wte"},
      {"model.output_query", "final_res_query"},
  };
  for (const auto& [ours, theirs] : kNames) {
    if (name.starts_with(ours)) return concat(theirs, name.substr(ours.size()));
  }
  return name;
}

}  // namespace

Plan translate_embla(const Json& config) {
  config["embla_q4"].or_else(config["quantization"]).require_unset();
  if (!config["use_qk_norm"].flag_or(true)) config["use_qk_norm"].refuse("false is not supported");
  Plan plan = start_plan(config);
  plan.head_epsilon = std::numeric_limits<float>::epsilon();
  plan.logit_cap = static_cast<float>(config["final_logit_softcapping"].positive_or(0));
  plan.residual_blocks = true;
  // The blocks are the embedding, the first layers, the memory, and then each further group of layers.
  const int block_layers = config["attn_res_block"].size();
  plan.streams = 2 + ceil_div(layer_count(config), block_layers);
  for (int layer = 0; layer < layer_count(config); ++layer) {
    const FfnPlan ffn = embla_ffn(config, layer);
    switch (embla_layer_type(config, layer)) {
      case EmblaLayerType::sliding: add_sliding_layer(config, plan, ffn); break;
      case EmblaLayerType::full: add_full_layer(config, plan, ffn, layer); break;
      case EmblaLayerType::sparse: add_embla_sparse_layer(config, plan, ffn); break;
    }
    plan.layers.back().block = layer < block_layers ? 1 : 2 + layer / block_layers;
    if (layer != layer_before_memory(config)) continue;
    add_memory_layer(plan, read_ngrams(config));
    plan.layers.back().block = 2;
  }
  return plan;
}

TensorSource locate_embla(const Json& config, const TensorSpec& tensor) {
  if (tensor.name == "model.ngrams.weight") return {concat(kEmblaTable, "/weight")};
  const int planned = layer_in(tensor.name);
  const int memory = layer_before_memory(config) + 1;
  if (planned < 0) return {embla_name(tensor.name)};
  if (planned == memory) return locate_memory(tensor.name);

  const int layer = planned > memory ? planned - 1 : planned;
  const std::string name =
      concat("transformer.h.", layer, ".", embla_name(tensor.name.substr(layer_prefix(planned).size())));
  // The denominator of ReLU² attention starts at √head_dim.
  if (name.ends_with("sinks"))
    return {.offset = std::log(static_cast<float>(read_attention(config).key_dim)) / 2};
  if (tensor.role != TensorRole::norm) return {name};
  if (embla_layer_type(config, layer) == EmblaLayerType::sliding) return {.name = name, .offset = 1};
  // Layers that share keys each have their own gains for them. Nothing rotates, so the queries take those.
  if (name.ends_with("k_norm.weight")) return {.offset = 1};
  return {.name = name, .offset = 1, .factor = replaced(name, "q_norm", "k_norm")};
}

}  // namespace hysparse
