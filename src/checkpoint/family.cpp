#include "checkpoint/family.h"

#include <array>

#include "checkpoint/families/families.h"

namespace hysparse {

std::span<const Family> families() {
  static constexpr std::array kFamilies{
      Family{"hysparse", "HySparse2, HySparse, Hybrid SWA", translate_hysparse},
      Family{"llama", "Llama 2 and 3, SmolLM2", translate_llama},
      Family{"mistral", "Mistral", translate_mistral},
      Family{"qwen2", "Qwen2, Qwen2.5", translate_qwen2},
      Family{"qwen3", "Qwen3", translate_qwen3},
      Family{"qwen3_moe", "Qwen3-MoE", translate_qwen3_moe},
  };
  return kFamilies;
}

ModelConfig::ModelConfig(const Json& config) : whole(config), text(config["text_config"].or_else(config)) {
  std::vector<std::string_view> types;
  for (const Family& known : families()) types.push_back(known.model_type);
  family = &families()[config["model_type"].choice(types)];
}

}  // namespace hysparse
