// MiMo-V2-Flash, in the spelling of its published config.json or in that of Transformers.
#include "checkpoint/families/common.h"
#include "checkpoint/families/families.h"
#include "checkpoint/rope.h"

namespace hysparse {
namespace {

constexpr double kRotatedShare = 0.334;

bool slides(const Json& config, int layer) {
  if (config["layer_types"]) return sliding_layers(config, {})[layer];
  return per_layer(config, "hybrid_layer_pattern")[layer].integer(0, 1) == 1;
}

FfnPlan mimo_ffn(const Json& config, int layer) {
  const bool routed = config["mlp_layer_types"]
                          ? per_layer(config, "mlp_layer_types")[layer].choice({"dense", "sparse"}) == 1
                          : per_layer(config, "moe_layer_freq")[layer].integer(0, 1) == 1;
  if (!routed) return dense_ffn(config);
  config["n_shared_experts"].require_unset();
  if (config["n_group"].size_or(1) != 1) config["n_group"].refuse("above 1 is not supported");
  if (config["scoring_func"]) config["scoring_func"].choice({"sigmoid"});
  FfnPlan ffn = routed_ffn(config, config["n_routed_experts"]);
  ffn.routing.normalize = config["norm_topk_prob"].flag_or(true);
  ffn.routing.scale = static_cast<float>(config["routed_scaling_factor"].positive_or(1));
  return ffn;
}

Attention mimo_window_attention(const Json& config, Plan& plan) {
  Attention attention = read_attention(config, "swa_");
  if (!config["swa_num_key_value_heads"]) attention.kv_heads *= 2;
  if (attention.heads % attention.kv_heads != 0) config["swa_num_key_value_heads"].refuse("is missing");
  // `sliding_window_size` does not count the token itself.
  const Json before = config["sliding_window_size"];
  attention.window = before ? before.size() + 1 : config["sliding_window"].size();
  const double theta = config["swa_rope_theta"].positive_or(1e4);
  attention.rotation = add_rotation(plan, window_rotation(config, attention.key_dim, theta, kRotatedShare));
  return attention;
}

Attention mimo_global_attention(const Json& config, Plan& plan) {
  Attention attention = read_attention(config);
  attention.rotation = add_rotation(plan, global_rotation(config, attention.key_dim, 5e6, kRotatedShare));
  return attention;
}

}  // namespace

Plan translate_mimo(const Json& config) {
  Plan plan = start_plan(config);
  plan.norm_epsilon =
      static_cast<float>(config["rms_norm_eps"].or_else(config["layernorm_epsilon"]).positive_or(1e-5));
  for (int layer = 0; layer < layer_count(config); ++layer) {
    const bool sliding = slides(config, layer);
    Attention attention = sliding ? mimo_window_attention(config, plan) : mimo_global_attention(config, plan);
    attention.bias = config["attention_bias"].flag_or(false);
    add_layer(plan, attention, mimo_ffn(config, layer)).reads.front().sink =
        config[sliding ? "add_swa_attention_sink_bias" : "add_full_attention_sink_bias"].flag_or(sliding);
  }
  return plan;
}

TensorSource locate_mimo(const Json& config, const TensorSpec& tensor) {
  TensorSource source{replaced(tensor.name, ".sinks", ".attention_sink_bias")};
  const bool values = tensor.name.find(".v_proj.") != std::string::npos;
  if (values) {
    const char* key = "attention_value_scale";
    source.scale = static_cast<float>(config[key].number_or(config.has(key) ? 1 : 0.707));
  }
  // Only the full layers' heads end inside a block of scales.
  const Attention full = read_attention(config);
  if (tensor.name.ends_with(values ? "v_proj.weight" : "k_proj.weight") &&
      tensor.shape.rows == full.kv_heads * (values ? full.value_dim : full.key_dim)) {
    source.fused = {replaced(tensor.name, "v_proj", "k_proj"), full.kv_heads, full.key_dim};
  }
  return source;
}

}  // namespace hysparse
