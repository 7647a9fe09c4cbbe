#pragma once

#include "checkpoint/family.h"

namespace hysparse {

Plan translate_hysparse(const Json& config);

Plan translate_llama(const Json& config);
Plan translate_mistral(const Json& config);

Plan translate_qwen2(const Json& config);
Plan translate_qwen3(const Json& config);
Plan translate_qwen3_moe(const Json& config);

Plan translate_gemma3(const Json& config);
TensorSource locate_gemma3(const Json& config, const TensorSpec& tensor);
constexpr std::string_view kGemma3Defaults = R"({
  "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
  "query_pre_attn_scalar": 256, "sliding_window": 4096, "max_position_embeddings": 131072})";

Plan translate_mimo(const Json& config);
TensorSource locate_mimo(const Json& config, const TensorSpec& tensor);

}  // namespace hysparse
