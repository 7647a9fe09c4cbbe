// Gemma 3: window and full layers, with a norm before and after each sublayer. Gemma 4 adds an input for each
// layer, and its last layers read earlier layers' caches.
#include <cmath>
#include <cstdlib>
#include <numbers>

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

LayerPlan& add_gemma_layer(const Json& config, Plan& plan, const Attention& attention, int cache) {
  const FfnPlan ffn{.activation = read_activation(config["hidden_activation"], Activation::gelu_tanh),
                    .dense_width = config["intermediate_size"].size()};
  LayerPlan& layer = add_layer(plan, attention, ffn, cache);
  layer.output_bias = attention.bias;
  layer.output_norms = true;
  return layer;
}

std::string gemma_name(std::string name) {
  name = replaced(name, "post_attention_layernorm", "pre_feedforward_layernorm");
  name = replaced(name, "attn_output_norm", "post_attention_layernorm");
  return replaced(name, "mlp_output_norm", "post_feedforward_layernorm");
}

// The configuration with this layer's own size of head.
Json gemma4_layer_config(const Json& config, int layer, bool sliding) {
  const Json overrides = config["per_layer_config"];
  if (!overrides) return sliding ? config : config.with("head_dim", config["global_head_dim"]);
  Json own = config;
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
    add_gemma_layer(config, plan, attention, add_cache(plan, attention)).score_scale =
        static_cast<float>(1 / std::sqrt(config["query_pre_attn_scalar"].positive()));
  }
  return plan;
}

TensorSource locate_gemma3(const Json& /*config*/, const TensorSpec& tensor) {
  return {.name = gemma_name(tensor.name), .offset = tensor.role == TensorRole::norm ? 1.0F : 0.0F};
}

Plan translate_gemma4(const Json& config) {
  config["enable_moe_block"].require_unset();
  config["attention_k_eq_v"].require_unset();
  if (config["use_bidirectional_attention"]) config["use_bidirectional_attention"].choice({"vision"});
  Plan plan = start_gemma(config);
  const int width = config["hidden_size_per_layer_input"].size(kWidestHead);
  plan.layer_inputs = {width, static_cast<float>(std::sqrt(width)) * kInputShare};
  if (config["vocab_size_per_layer_input"].size_or(plan.vocab_size) != plan.vocab_size) {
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
    LayerPlan& layer = add_gemma_layer(own, plan, attention, cache);
    layer.score_scale = 1;
    if (shared && config["use_double_wide_mlp"].flag_or(false)) layer.ffn.dense_width *= 2;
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
              return rows_of(all, int64_t{layer} * shape.rows, shape);
            }};
  }
  if (tensor.name == "model.layer_inputs.weight") {
    return {.name = "model.embed_tokens_per_layer.weight",
            .stored_shape = {shape.rows / layers, layers * shape.cols},
            .rearrange = [shape](const Matrix& wide) {
              Matrix table = wide.format.quantized() ? convert_matrix(wide, {DType::bf16}) : wide;
              table.shape = shape;
              return table;
            }};
  }
  std::string name = replaced(gemma_name(tensor.name), "layer_input.gate_proj", "per_layer_input_gate");
  name = replaced(name, "layer_input.down_proj", "per_layer_projection");
  name = replaced(name, "layer_input.output_norm", "post_per_layer_input_norm");
  return {replaced(name, "layer_input.stream_scale", "layer_scalar")};
}

}  // namespace hysparse
