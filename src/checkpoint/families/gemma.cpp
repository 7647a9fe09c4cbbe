// Gemma 3: window and full layers, with a norm before and after each sublayer.
#include <cmath>

#include "checkpoint/families/common.h"
#include "checkpoint/families/families.h"
#include "checkpoint/rope.h"

namespace hysparse {
namespace {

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

}  // namespace hysparse
