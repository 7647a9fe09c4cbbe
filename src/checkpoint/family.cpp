#include "checkpoint/family.h"

#include <algorithm>
#include <array>

#include "base/rearranging.h"
#include "checkpoint/families/families.h"

namespace hysparse {

Matrix TensorSource::apply(Matrix matrix) const {
  if (rearrange) matrix = rearrange(matrix);
  if (scale == 1 && offset == 0) return matrix;
  if (matrix.format.quantized() && offset == 0) {
    for (float& each : matrix.scales) each *= scale;
    for (float& each : matrix.offsets) each *= matrix.format.offsets == Offsets::added ? scale : 1;
    return matrix;
  }
  std::vector<float> values = floats_of(matrix);
  for (float& value : values) value = value * scale + offset;
  return encode_matrix(values, matrix.shape, {});
}

StoredMatrix TensorSource::applied_to(std::vector<StoredMatrix> parts, MatrixShape shape) const {
  const MatrixFormat format = parts.empty() ? MatrixFormat{} : parts.front().format;
  const bool reordered = parts.size() == 1 && parts.front().reordered;
  return {format,
          [source = *this, parts = std::move(parts), shape] {
            if (parts.empty()) return encode_matrix(std::vector(shape.elements(), source.offset), shape, {});
            std::vector<Matrix> matrices(parts.size());
            std::ranges::transform(parts, matrices.begin(),
                                   [](const StoredMatrix& part) { return part.read(); });
            if (!source.factor.empty()) {
              std::vector<float> values = floats_of(source.apply(matrices[0]));
              std::ranges::transform(values, floats_of(source.apply(matrices[1])), values.begin(),
                                     std::multiplies());
              return encode_matrix(values, shape, {});
            }
            return source.apply(parts.size() == 1 ? std::move(matrices[0]) : stack_rows(matrices, shape));
          },
          reordered};
}

std::span<const Family> families() {
  static constexpr std::array kFamilies{
      Family{"hysparse", "HySparse2, HySparse, Hybrid SWA", translate_hysparse},
      Family{"llama", "Llama 2 and 3, SmolLM2", translate_llama},
      Family{"mistral", "Mistral", translate_mistral},
      Family{"ministral3", "Ministral 3 and Devstral 2 without their encoders", translate_ministral3},
      Family{"mistral3", "Mistral Small 3.1 and 3.2, Ministral 3, text only", translate_mistral3},
      Family{"smollm3", "SmolLM3", translate_smollm3, nullptr, kSmolLm3Defaults},
      Family{"qwen2", "Qwen2, Qwen2.5", translate_qwen2},
      Family{"qwen3", "Qwen3", translate_qwen3},
      Family{"qwen3_moe", "Qwen3-MoE", translate_qwen3_moe},
      Family{"qwen3_next", "Qwen3-Next", translate_qwen_hybrid, locate_qwen3_next, kQwen3NextDefaults},
      Family{"qwen3_5", "Qwen3.5 and later, text only", translate_qwen_hybrid, locate_qwen3_5},
      Family{"qwen3_5_text", "the same without their encoders", translate_qwen_hybrid, locate_qwen3_5},
      Family{"qwen3_5_moe", "Qwen3.5 and later with experts, text only", translate_qwen_hybrid,
             locate_qwen3_5},
      Family{"qwen3_5_moe_text", "the same without their encoders", translate_qwen_hybrid, locate_qwen3_5},
      Family{"gemma3_text", "Gemma 3 270M and 1B", translate_gemma3, locate_gemma3, kGemma3Defaults},
      Family{"gemma3", "Gemma 3 4B, 12B and 27B, text only", translate_gemma3, locate_gemma3,
             kGemma3Defaults},
      Family{"gemma4", "Gemma 4, text only", translate_gemma4, locate_gemma4, kGemma4Defaults},
      Family{"gemma4_text", "Gemma 4 without its encoders", translate_gemma4, locate_gemma4, kGemma4Defaults},
      Family{"gpt_oss", "gpt-oss", translate_gpt_oss, locate_gpt_oss, kGptOssDefaults},
      Family{"kolibri1_1", "Kolibri 1.1", translate_kolibri, locate_kolibri, kKolibriDefaults},
      Family{"embla", "Embla 1", translate_embla, locate_embla, kEmblaDefaults, kEmblaTable},
      Family{"mimo_v2_flash", "MiMo-V2-Flash", translate_mimo, locate_mimo},
  };
  return kFamilies;
}

ModelConfig::ModelConfig(const Json& config) : whole(config), text(config["text_config"].or_else(config)) {
  std::vector<std::string_view> types;
  for (const Family& known : families()) types.push_back(known.model_type);
  family = &families()[config["model_type"].choice(types)];
  for (const Json& causal : {whole["is_causal"], text["is_causal"]}) {
    if (!causal.flag_or(true))
      causal.refuse("false is not supported: attention here sees only earlier tokens");
  }
  // A stored head still counts.
  if (const Json tied = whole["tie_word_embeddings"]; tied.flag_or(false))
    text = text.with("tie_word_embeddings", tied);
  const Json defaults = Json::parse(family->defaults, "the family's defaults");
  for (const std::string& key : defaults.keys()) {
    if (!text.has(key)) text = text.with(key, defaults[key]);
  }
}

}  // namespace hysparse
