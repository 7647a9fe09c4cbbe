#pragma once

#include "checkpoint/family.h"

namespace hysparse {

Plan translate_hysparse(const Json& config);

Plan translate_llama(const Json& config);
Plan translate_mistral(const Json& config);
Plan translate_ministral3(const Json& config);
Plan translate_mistral3(const Json& config);

Plan translate_smollm3(const Json& config);
constexpr std::string_view kSmolLm3Defaults =
    R"({"num_key_value_heads": 4, "max_position_embeddings": 32768})";

Plan translate_qwen2(const Json& config);
Plan translate_qwen3(const Json& config);
Plan translate_qwen3_moe(const Json& config);

Plan translate_qwen_hybrid(const Json& config);
TensorSource locate_qwen3_5(const Json& config, const TensorSpec& tensor);
TensorSource locate_qwen3_next(const Json& config, const TensorSpec& tensor);
constexpr std::string_view kQwen3NextDefaults = R"({"mtp_num_hidden_layers": 1})";

Plan translate_gemma3(const Json& config);
TensorSource locate_gemma3(const Json& config, const TensorSpec& tensor);
constexpr std::string_view kGemma3Defaults = R"({
  "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
  "query_pre_attn_scalar": 256, "sliding_window": 4096, "max_position_embeddings": 131072})";

Plan translate_gemma4(const Json& config);
TensorSource locate_gemma4(const Json& config, const TensorSpec& tensor);
constexpr std::string_view kGemma4Defaults = R"({
  "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131072, "rope_parameters": {
  "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})";

Plan translate_embla(const Json& config);
TensorSource locate_embla(const Json& config, const TensorSpec& tensor);
constexpr std::string_view kEmblaDefaults =
    R"({"max_position_embeddings": 262144, "rms_norm_eps": 0.0078125})";
constexpr std::string_view kEmblaTable = "engram_table.safetensors";

Plan translate_gpt_oss(const Json& config);
TensorSource locate_gpt_oss(const Json& config, const TensorSpec& tensor);
constexpr std::string_view kGptOssDefaults = R"({
  "head_dim": 64, "num_key_value_heads": 8, "num_experts_per_tok": 4, "sliding_window": 128, "rms_norm_eps": 1e-5,
  "max_position_embeddings": 131072})";

Plan translate_kolibri(const Json& config);
TensorSource locate_kolibri(const Json& config, const TensorSpec& tensor);
constexpr std::string_view kKolibriDefaults = R"({
  "head_dim": 128, "num_key_value_heads": 4, "num_experts_per_tok": 6, "sliding_window": 513,
  "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "mlp_only_intermediate_size": 3584,
  "index_topk": 2048, "index_pool_size": 16384, "index_compression": 16, "index_num_heads": 12,
  "index_num_local_tokens": 128, "index_num_sink_tokens": 8, "max_position_embeddings": 262144})";

Plan translate_mimo(const Json& config);
TensorSource locate_mimo(const Json& config, const TensorSpec& tensor);

}  // namespace hysparse
