#include "checkpoint/families/common.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/rope.h"

namespace hysparse {

Plan start_plan(const Json& config, bool tied_by_default) {
  Plan plan;
  plan.vocab_size = config["vocab_size"].size();
  plan.hidden = config["hidden_size"].size(kWidestHidden);
  plan.norm_epsilon = static_cast<float>(config["rms_norm_eps"].positive_or(1e-6));
  plan.tied_embeddings = config["tie_word_embeddings"].flag_or(tied_by_default);
  plan.max_context = context_length(config);
  return plan;
}

int layer_count(const Json& config) { return config["num_hidden_layers"].size(kMostLayers); }

std::vector<Json> per_layer(const Json& config, const char* key) {
  std::vector<Json> items = config[key].items();
  if (std::ssize(items) != layer_count(config)) config[key].refuse("must have num_hidden_layers entries");
  return items;
}

std::vector<bool> sliding_layers(const Json& config, std::vector<bool> fallback) {
  if (!config["layer_types"]) return fallback;
  std::vector<bool> sliding;
  for (const Json& type : per_layer(config, "layer_types")) {
    sliding.push_back(type.choice({"sliding_attention", "full_attention"}) == 0);
  }

  return sliding;
}

int add_rotation(Plan& plan, const Rotation& rotation) {
  const auto index = std::ranges::find(plan.rotations, rotation) - plan.rotations.begin();
  if (index == std::ssize(plan.rotations)) plan.rotations.push_back(rotation);
  return static_cast<int>(index);
}

Attention read_attention(const Json& config, const std::string& prefix) {
  const auto key = [&](const std::string& name) { return config[prefix + name].or_else(config[name]); };
  Attention attention;
  attention.heads = key("num_attention_heads").size(kMostHeads);
  attention.kv_heads = key("num_key_value_heads").size_or(attention.heads);
  if (attention.heads % attention.kv_heads != 0) {
    key("num_key_value_heads").refuse("must divide the ", attention.heads, " query heads");
  }
  attention.key_dim = key("head_dim").size_or(config["hidden_size"].size() / attention.heads, kWidestHead);
  if (attention.key_dim < 1 || attention.key_dim > kWidestHead) key("head_dim").refuse("is missing");
  attention.value_dim = key("v_head_dim").size_or(attention.key_dim, kWidestHead);
  return attention;
}

int add_cache(Plan& plan, const Attention& attention) {
  plan.caches.push_back({.layer = plan.layer_count(),
                         .source = plan.layer_count(),
                         .window = attention.window,
                         .heads = attention.kv_heads,
                         .key = {attention.key_dim, attention.bias, attention.norm, attention.rotation},
                         .value = {attention.value_dim, attention.bias}});
  return static_cast<int>(plan.caches.size()) - 1;
}

AttentionPlan& add_layer(Plan& plan, const Attention& attention, const FfnPlan& ffn) {
  return add_layer(plan, attention, ffn, add_cache(plan, attention));
}

AttentionPlan& add_layer(Plan& plan, const Attention& attention, const FfnPlan& ffn, int cache) {
  const AttentionPlan mixer{.heads = attention.heads,
                            .query_bias = attention.bias,
                            .query_norm = attention.norm,
                            .score_scale = static_cast<float>(1 / std::sqrt(attention.key_dim)),
                            .reads = {{.cache = cache, .rotation = attention.rotation}}};
  return plan.layers.emplace_back(LayerPlan{{mixer, ffn}}).attention();
}

Activation read_activation(const Json& name, Activation fallback) {
  if (!name) return fallback;
  return name.choice({"silu", "swish", "gelu_pytorch_tanh", "gelu_new"}) < 2 ? Activation::silu
                                                                             : Activation::gelu_tanh;
}

FfnPlan dense_ffn(const Json& config) {
  config["mlp_bias"].require_unset();
  return {.activation = read_activation(config["hidden_act"]),
          .dense_width = config["intermediate_size"].size()};
}

FfnPlan routed_ffn(const Json& config, const Json& experts) {
  constexpr int kMostExperts = 1 << 16;
  return {.activation = read_activation(config["hidden_act"]),
          .expert_width = config["moe_intermediate_size"].size(),
          .routing = {.experts = experts.size(kMostExperts),
                      .chosen = config["num_experts_per_tok"].size(experts.size())}};
}

int layer_in(const std::string& name) {
  const std::string prefix = "model.layers.";
  return name.starts_with(prefix) ? std::stoi(name.substr(prefix.size())) : -1;
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  if (const size_t at = text.find(from); at != std::string::npos) text.replace(at, from.size(), to);
  return text;
}

}  // namespace hysparse
