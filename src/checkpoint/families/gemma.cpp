// Gemma 3: window and full layers, with a norm before and after each sublayer. The small Gemma 4s add an
// input for each layer, and their last layers read earlier layers' caches.
#include <cmath>
#include <cstdlib>
#include <numbers>

#include "base/rearranging.h"
#include "checkpoint/families/common.h"
#include "checkpoint/families/families.h"
#include "checkpoint/rope.h"

namespace hysparse {
namespace {

// A Gemma 4 layer's input is the sum of two parts, times this.
constexpr float kInputShare = std::numbers::sqrt2_v<float> / 2;

Plan start_gemma(const Json& config) {
  config["attn_logit_softcapping"].require_unset();
  Plan plan = start_plan(config, true);
  plan.embedding_scale = static_cast<float>(std::sqrt(plan.hidden));
  plan.logit_cap = static_cast<float>(config["final_logit_softcapping"].positive_or(0));
  return plan;
}

std::vector<bool> gemma_sliding_layers(const Json& config) {
  std::vector<bool> usual;
  for (int layer = 1; layer <= layer_count(config); ++layer) {
    usual.push_back(layer % config["sliding_window_pattern"].size_or(6) != 0);
  }
  return sliding_layers(config, usual);
}

Attention gemma_attention(const Json& config, Plan& plan, bool sliding) {
  Attention attention = read_attention(config);
  attention.norm = true;
  attention.bias = config["attention_bias"].flag_or(false);
  attention.window = sliding ? config["sliding_window"].size() : 0;
  const double window_theta = config["rope_local_base_freq"].positive_or(1e4);
  attention.rotation = add_rotation(plan, sliding ? window_rotation(config, attention.key_dim, window_theta)
                                                  : global_rotation(config, attention.key_dim, 1e6));
  return attention;
}

FfnPlan gemma_ffn(const Json& config) {
  return {.activation = read_activation(config["hidden_activation"], Activation::gelu_tanh),
          .dense_width = config["intermediate_size"].size()};
}

AttentionPlan& add_gemma_layer(Plan& plan, const Attention& attention, const FfnPlan& ffn, int cache) {
  AttentionPlan& mixer = add_layer(plan, attention, ffn, cache);
  mixer.output_bias = attention.bias;
  plan.layers.back().output_norms = true;
  return mixer;
}

FfnPlan gemma4_ffn(const Json& config, bool shares_cache) {
  FfnPlan ffn = gemma_ffn(config);
  if (shares_cache && config["use_double_wide_mlp"].flag_or(false)) ffn.dense_width *= 2;
  if (!config["enable_moe_block"].flag_or(false)) return ffn;
  const FfnPlan routed =
      routed_ffn(config.with("num_experts_per_tok", config["top_k_experts"]), config["num_experts"]);
  ffn.expert_width = routed.expert_width;
  ffn.routing = routed.routing;
  ffn.routing.score = RouterScore::softmax;
  ffn.joining = Joining::normalised;
  return ffn;
}

std::string gemma_name(std::string name) {
  name = replaced(name, "post_attention_layernorm", "pre_feedforward_layernorm");
  name = replaced(name, "attn_output_norm", "post_attention_layernorm");
  return replaced(name, "mlp_output_norm", "post_feedforward_layernorm");
}

// The configuration with this layer's own size of head.
Json gemma4_layer_config(const Json& config, int layer, bool sliding) {
  const Json overrides = config["per_layer_config"];
  Json own = config;
  if (!overrides && !sliding) {
    own = own.with("head_dim", config["global_head_dim"]);
    const Json heads = config["num_global_key_value_heads"];
    if (heads && config["attention_k_eq_v"].flag_or(false)) own = own.with("num_key_value_heads", heads);
  }
  if (!overrides) return own;
  for (const std::string& index : overrides.keys()) {
    if (std::strtol(index.c_str(), nullptr, 10) != layer) continue;  // it may have leading zeros
    for (const std::string& key : overrides[index].keys()) own = own.with(key, overrides[index][key]);
  }
  return own;
}

int shared_cache(const Json& config, const Plan& plan, const Attention& attention) {
  for (int index = static_cast<int>(plan.caches.size()) - 1; index >= 0; --index) {
    const CachePlan& cache = plan.caches[index];
    if (cache.window != attention.window) continue;
    if (cache.key.dim == attention.key_dim && cache.heads == attention.kv_heads) return index;
    break;
  }
  config["num_kv_shared_layers"].refuse("leaves layer ", plan.layer_count(), " no cache of its kind to read");
}

}  // namespace

Plan translate_gemma3(const Json& config) {
  config["use_bidirectional_attention"].require_unset();
  Plan plan = start_gemma(config);
  for (const bool sliding : gemma_sliding_layers(config)) {
    const Attention attention = gemma_attention(config, plan, sliding);
    add_gemma_layer(plan, attention, gemma_ffn(config), add_cache(plan, attention)).score_scale =
        static_cast<float>(1 / std::sqrt(config["query_pre_attn_scalar"].positive()));
  }
  return plan;
}

TensorSource locate_gemma3(const Json& /*config*/, const TensorSpec& tensor) {
  return {.name = gemma_name(tensor.name), .offset = tensor.role == TensorRole::norm ? 1.0F : 0.0F};
}

Plan translate_gemma4(const Json& config) {
  if (config["use_bidirectional_attention"]) config["use_bidirectional_attention"].choice({"vision"});
  Plan plan = start_gemma(config);
  const auto width = static_cast<int>(config["hidden_size_per_layer_input"].integer(0, kWidestHead));
  if (width > 0 && config["vocab_size_per_layer_input"].size_or(plan.vocab_size) != plan.vocab_size) {
    config["vocab_size_per_layer_input"].refuse("must equal vocab_size");
  }
  plan.vocab_size =
      config["vocab_size"].size(INT32_MAX / layer_count(config));  // the table has a row for each pair

  std::vector<bool> sliding = gemma_sliding_layers(config);
  sliding.back() = false;
  const int first_shared = layer_count(config) - config["num_kv_shared_layers"].count_or(0);
  for (int index = 0; index < layer_count(config); ++index) {
    const Json own = gemma4_layer_config(config, index, sliding[index]);
    const Attention attention = gemma_attention(own, plan, sliding[index]);
    const bool shared = index >= first_shared;
    const int cache = shared ? shared_cache(config, plan, attention) : add_cache(plan, attention);
    plan.caches[cache].value.norm = true;
    plan.caches[cache].one_projection = !sliding[index] && config["attention_k_eq_v"].flag_or(false);
    const FfnPlan ffn = gemma4_ffn(own, shared);
    add_gemma_layer(plan, attention, ffn, cache).score_scale = 1;
    std::vector<SublayerPlan>& sublayers = plan.layers.back().sublayers;
    const float table_scale = static_cast<float>(std::sqrt(width)) * kInputShare;
    if (width > 0) sublayers.emplace_back(LayerInputPlan{width, table_scale, ffn.activation});
    sublayers.emplace_back(StreamScalePlan());
  }
  return plan;
}

TensorSource locate_gemma4(const Json& config, const TensorSpec& tensor) {
  const int layers = layer_count(config);
  const MatrixShape shape = tensor.shape;
  if (tensor.name.ends_with("v_norm.weight")) return {.offset = 1};
  if (tensor.name.ends_with("layer_input.norm.weight"))
    return {"model.per_layer_projection_norm.weight", kInputShare};
  if (tensor.name.ends_with("layer_input.embedding_proj.weight")) {
    return {.name = "model.per_layer_model_projection.weight",
            .scale = 1 / std::sqrt(static_cast<float>(shape.cols)),
            .stored_shape = {layers * shape.rows, shape.cols},
            .rearrange = [shape, layer = layer_in(tensor.name)](const Matrix& all) {
              return rows_of(all, int64_t{layer} * shape.rows, {shape.rows, all.shape.cols});
            }};
  }
  if (tensor.name == "model.layer_inputs.weight") {
    return {.name = "model.embed_tokens_per_layer.weight",
            .stored_shape = {shape.rows / layers, layers * shape.cols},
            .rearrange = [shape](const Matrix& wide) { return split_rows(wide, shape); }};
  }
  static constexpr std::pair<const char*, const char*> kNames[]{
      {"layer_input.gate_proj", "per_layer_input_gate"},
      {"layer_input.down_proj", "per_layer_projection"},
      {"layer_input.output_norm", "post_per_layer_input_norm"},
      {"stream_scale", "layer_scalar"},
      {"mlp.shared_expert.", "mlp."},
      {"mlp.experts.", "experts."},
      {"mlp.gate.weight", "router.proj.weight"},
      {"mlp.router_norm.weight", "router.scale"},
      {"mlp.expert_scales", "router.per_expert_scale"},
      {"mlp.experts_norm", "pre_feedforward_layernorm_2"},
      {"mlp.dense_output_norm", "post_feedforward_layernorm_1"},
      {"mlp.experts_output_norm", "post_feedforward_layernorm_2"},
  };
  std::string name = gemma_name(tensor.name);
  for (const auto& [ours, theirs] : kNames) name = replaced(name, ours, theirs);
  return {name, name.ends_with("router.scale") ? 1 / std::sqrt(static_cast<float>(shape.cols)) : 1};
}

}  // namespace hysparse
