// Qwen2 has biases on queries, keys and values. Qwen3 normalises queries and keys instead.
#include "checkpoint/families/common.h"
#include "checkpoint/families/families.h"
#include "checkpoint/rope.h"

namespace hysparse {
namespace {

// `first_sliding` is the first layer with a window, if the configuration turns windows on.
Plan qwen_decoder(const Json& config, Attention attention, int first_sliding,
                  FfnPlan (*ffn_of)(const Json&, int)) {
  config["dual_chunk_attention_config"].require_unset();
  Plan plan = start_plan(config);
  attention.rotation = add_rotation(plan, global_rotation(config, attention.key_dim, 10000));
  const int window = config["use_sliding_window"].flag_or(false) ? config["sliding_window"].size_or(0) : 0;
  std::vector<bool> usual(layer_count(config));
  for (int layer = first_sliding; layer < layer_count(config); ++layer) usual[layer] = true;
  for (const bool sliding : sliding_layers(config, usual)) {
    attention.window = sliding ? window : 0;
    add_layer(plan, attention, ffn_of(config, plan.layer_count())).output_bias =
        attention.norm && attention.bias;
  }
  return plan;
}

Attention qwen3_attention(const Json& config) {
  Attention attention = read_attention(config);
  attention.norm = true;
  attention.bias = config["attention_bias"].flag_or(false);
  return attention;
}

int first_sliding_layer(const Json& config) { return config["max_window_layers"].count_or(28); }

FfnPlan always_dense(const Json& config, int /*layer*/) { return dense_ffn(config); }

FfnPlan dense_or_routed(const Json& config, int layer) { return qwen_ffn(config, layer, false); }

}  // namespace

FfnPlan qwen_ffn(const Json& config, int layer, bool normalize_by_default) {
  bool dense = (layer + 1) % config["decoder_sparse_step"].size_or(1) != 0;
  if (const Json listed = config["mlp_only_layers"]) {
    for (const Json& index : listed.items()) dense = dense || index.count_or(-1) == layer;
  }
  if (dense) return dense_ffn(config);
  FfnPlan ffn = routed_ffn(config, config["num_experts"].or_else(config["num_local_experts"]));
  ffn.routing.score = RouterScore::softmax;
  ffn.routing.normalize = config["norm_topk_prob"].flag_or(normalize_by_default);
  return ffn;
}

Plan translate_qwen2(const Json& config) {
  Attention attention = read_attention(config);
  attention.bias = true;
  return qwen_decoder(config, attention, first_sliding_layer(config), always_dense);
}

Plan translate_qwen3(const Json& config) {
  return qwen_decoder(config, qwen3_attention(config), first_sliding_layer(config), always_dense);
}

Plan translate_qwen3_moe(const Json& config) {
  return qwen_decoder(config, qwen3_attention(config), 0, dense_or_routed);
}

}  // namespace hysparse
