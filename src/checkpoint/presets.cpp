#include "checkpoint/presets.h"

namespace hysparse {
namespace {

// The key `layer_types`: every layer is of the `usual` type, but those that `is_full` picks.
template <typename IsFull, typename Usual>
std::string layer_types(int layers, IsFull is_full, Usual usual) {
  std::string list;
  for (int layer = 0; layer < layers; ++layer) {
    list += concat(layer == 0 ? "\"" : ", \"", is_full(layer) ? "full" : usual(layer), "_attention\"");
  }
  return "\"layer_types\": [" + list + "]";
}

const char* sliding(int /*layer*/) { return "sliding"; }
const char* sparse(int /*layer*/) { return "sparse"; }

Preset preset(const std::string& name, const std::vector<std::string>& groups) {
  std::string members;
  for (const std::string& group : groups) members += (members.empty() ? "" : ",") + group;
  return {name, Json::parse("{" + members + "}", name)};
}

constexpr const char* kPaper = R"(
  "model_type": "hysparse", "vocab_size": 151936, "hidden_size": 2048, "num_attention_heads": 64,
  "sliding_window": 128, "rotary_dim": 64, "rope_theta": 10000, "attention_gate": "head",
  "residual_streams": 4, "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
  "shared_expert_intermediate_size": 512, "max_position_embeddings": 2097152)";

constexpr const char* kPaperBaseline = R"(
  "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "global_rope_theta": 640000)";

constexpr const char* kQwen3 = R"(
  "vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "rope_theta": 1000000,
  "max_position_embeddings": 40960)";

constexpr const char* kGemma4 = R"(
  "model_type": "gemma4_text", "vocab_size": 262144, "num_attention_heads": 8, "sliding_window": 512,
  "hidden_size_per_layer_input": 256, "final_logit_softcapping": 30)";

constexpr const char* kQwenHybrid = R"(
  "head_dim": 256, "rope_theta": 10000000, "max_position_embeddings": 262144, "linear_conv_kernel_dim": 4,
  "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16)";

constexpr const char* kGptOss = R"(
  "model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
  "num_attention_heads": 64)";

constexpr const char* kLargeGemma4 = R"(
  "model_type": "gemma4_text", "vocab_size": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
  "attention_k_eq_v": true, "final_logit_softcapping": 30, "max_position_embeddings": 262144)";

}  // namespace

std::vector<Preset> presets() {
  return {
      preset("hysparse2-80b",
             {kPaper,
              layer_types(
                  49, [](int layer) { return layer == 12 || (layer >= 25 && layer % 6 == 1); },
                  [](int layer) { return layer < 25 ? "sliding" : "sparse"; }),
              R"("kv_bridge": {"25": 12, "31": 12, "37": 12, "43": 12}, "num_key_value_heads": 1,
                 "head_dim": 256, "sparse_top_k": 1024, "sparse_local": "forced")"}),
      preset("hysparse-80b", {kPaper, kPaperBaseline,
                              layer_types(
                                  49, [](int layer) { return layer % 12 == 0; }, sparse),
                              R"("sparse_top_k": 1024, "sparse_block_size": 64, "sparse_local": "gated")"}),
      preset("hybrid-swa-80b", {kPaper, kPaperBaseline,
                                layer_types(
                                    49, [](int layer) { return layer % 6 == 0; }, sliding)}),
      preset("smollm3-3b", {R"("model_type": "smollm3", "vocab_size": 128256, "num_hidden_layers": 36,
                               "hidden_size": 2048, "num_attention_heads": 16, "intermediate_size": 11008,
                               "rope_theta": 5000000, "max_position_embeddings": 65536)"}),
      preset("qwen3-8b", {kQwen3, R"("model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096,
                                     "num_key_value_heads": 8, "intermediate_size": 12288)"}),
      preset("qwen3-30b-a3b",
             {kQwen3, R"("model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048,
                         "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
                         "moe_intermediate_size": 768, "norm_topk_prob": true)"}),
      preset("qwen3-next-80b-a3b",
             {kQwenHybrid, R"("model_type": "qwen3_next", "vocab_size": 151936, "num_hidden_layers": 48,
                              "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2,
                              "linear_num_value_heads": 32, "num_experts": 512, "num_experts_per_tok": 10,
                              "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
                              "mtp_num_hidden_layers": 0)"}),
      preset("qwen3.5-0.8b",
             {kQwenHybrid, R"("model_type": "qwen3_5_text", "vocab_size": 248320, "num_hidden_layers": 24,
                              "hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2,
                              "linear_num_value_heads": 16, "intermediate_size": 3584,
                              "tie_word_embeddings": true)"}),
      preset("qwen3.8-27b",
             {kQwenHybrid, R"("model_type": "qwen3_5_text", "vocab_size": 248320, "num_hidden_layers": 64,
                              "hidden_size": 5120, "num_attention_heads": 24, "num_key_value_heads": 4,
                              "linear_num_value_heads": 48, "intermediate_size": 17408)"}),
      preset("qwen3.5-35b-a3b",
             {kQwenHybrid, R"("model_type": "qwen3_5_moe_text", "vocab_size": 248320, "num_hidden_layers": 40,
                              "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2,
                              "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
                              "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512)"}),
      preset(
          "ministral-3-8b",
          {R"("model_type": "ministral3", "vocab_size": 131072, "num_hidden_layers": 34, "hidden_size": 4096,
                 "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336,
                 "max_position_embeddings": 262144, "rope_parameters": {"rope_type": "yarn", "factor": 16,
                 "rope_theta": 1000000, "original_max_position_embeddings": 16384, "mscale": 1,
                 "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1})"}),
      preset("gpt-oss-20b", {kGptOss, R"("num_hidden_layers": 24, "num_local_experts": 32)"}),
      preset("gpt-oss-120b", {kGptOss, R"("num_hidden_layers": 36, "num_local_experts": 128)"}),
      preset("kolibri-1.1", {R"("model_type": "kolibri1_1", "vocab_size": 128000, "num_hidden_layers": 50,
                                "hidden_size": 2560, "num_attention_heads": 48, "num_experts": 384)"}),
      preset("gemma-4-31b", {kLargeGemma4, R"("num_hidden_layers": 60, "hidden_size": 5376,
                                              "num_attention_heads": 32, "num_key_value_heads": 16,
                                              "num_global_key_value_heads": 4, "intermediate_size": 21504)"}),
      preset("gemma-4-26b-a4b",
             {kLargeGemma4, R"("num_hidden_layers": 30, "hidden_size": 2816, "num_attention_heads": 16,
                               "num_key_value_heads": 8, "num_global_key_value_heads": 2, "intermediate_size": 2112,
                               "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8,
                               "moe_intermediate_size": 704)"}),
      preset("gemma-4-e2b", {kGemma4, R"("num_hidden_layers": 35, "sliding_window_pattern": 5,
                                         "num_kv_shared_layers": 20, "hidden_size": 1536, "num_key_value_heads": 1,
                                         "intermediate_size": 6144, "use_double_wide_mlp": true)"}),
      preset("gemma-4-e4b", {kGemma4, R"("num_hidden_layers": 42, "sliding_window_pattern": 6,
                                         "num_kv_shared_layers": 18, "hidden_size": 2560, "num_key_value_heads": 2,
                                         "intermediate_size": 10240)"}),
  };
}

}  // namespace hysparse
