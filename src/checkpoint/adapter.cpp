#include "checkpoint/adapter.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <regex>
#include <set>

#include "base/parallel.h"
#include "checkpoint/families/common.h"

namespace hysparse {
namespace {

namespace fs = std::filesystem;

Json load_adapter_settings(const fs::path& folder) {
  std::error_code ignored;
  const auto refuse = [&](const char* problem) { fail(ErrorKind::checkpoint, folder.string(), problem); };
  if (folder.extension() == ".gguf")
    refuse(" is a GGUF, but an adapter must be the PEFT folder that it was converted from");
  if (!exists(folder / "adapter_config.json", ignored))
    refuse(" is not a PEFT adapter: a folder with adapter_config.json");
  if (exists(folder / "adapter_model.bin", ignored) && !exists(folder / "adapter_model.safetensors", ignored))
    refuse(
        " has only adapter_model.bin, a pickle, which is not supported. Save it again with PEFT's "
        "save_pretrained");
  Json settings = Json::load(folder / "adapter_config.json");
  settings["peft_type"].choice({"LORA"});
  for (const char* key :
       {"fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters"})
    settings[key].require_unset();
  // Such adapters hold the difference from a base that their own start has changed.
  const std::string start = settings["init_lora_weights"].dump();
  for (const char* method : {"pissa", "olora", "corda", "loftq", "lora_ga"}) {
    if (start.find(method) != std::string::npos)
      settings["init_lora_weights"].refuse(
          printable(start),
          " needs changed base weights. Save it with PEFT's path_initial_model_for_weight_conversion");
  }
  return settings;
}

// As the checkpoint of a model for text alone would call it.
std::string plain_name(std::string name) {
  if (name.starts_with("base_model.model.")) name = replaced(name, "base_model.model.", "");
  return replaced(replaced(name, "language_model.", ""), ".base_layer.", ".");
}

bool is_of_encoder(const std::string& name) {
  return std::ranges::any_of(std::array{"vision", "visual", "audio", "multi_modal"},
                             [&](const char* word) { return name.find(word) != std::string::npos; });
}

Matrix product_of(const LowRank& factors) {
  const MatrixShape shape{factors.up.shape.rows, factors.down.shape.cols};
  const int rank = factors.down.shape.rows;
  const std::vector<float> up = floats_of(factors.up);
  const std::vector<float> down = floats_of(factors.down);
  std::vector<float> values(shape.elements());
  in_parallel(shape.rows, shape.cols, [&](int64_t first, int64_t end) {
    for (int64_t at = first * rank; at < end * rank; ++at) {
      float* row = &values[at / rank * shape.cols];
      std::transform(row, row + shape.cols, &down[at % rank * shape.cols], row,
                     [factor = up[at]](float sum, float each) { return sum + factor * each; });
    }
  });
  return encode_matrix(values, shape, {});
}

}  // namespace

Adapter::Adapter(const fs::path& folder, const ModelConfig& model, const std::vector<TensorSpec>& tensors)
    // Braces keep the order, so that the settings' errors come first.
    : Adapter{load_adapter_settings(folder), Safetensors::single_file(folder / "adapter_model.safetensors"),
              model, tensors} {}

Adapter::Adapter(Json settings, Safetensors files, const ModelConfig& model,
                 const std::vector<TensorSpec>& tensors)
    : settings_(std::move(settings)), files_(std::move(files)) {
  std::map<std::string, const StoredTensor*> by_name;
  for (const auto& [name, tensor] : files_.all()) by_name[plain_name(name)] = &tensor;
  std::set<const StoredTensor*> used;
  const auto find = [&](const std::string& name) -> const StoredTensor* {
    if (!by_name.contains(name)) return nullptr;
    const StoredTensor* tensor = *used.insert(by_name[name]).first;
    if (const StoredTensor* scales = row_scales_of(*tensor)) {
      scales->require_shape(
          {tensor->dimensions.empty() ? 1 : std::max<int64_t>(1, tensor->dimensions.front())});
      used.insert(scales);
    }
    return tensor;
  };
  for (const TensorSpec& tensor : tensors) {
    Change change{model.locate(tensor)};
    const std::string& name = change.source.name;
    if (tensor.role == TensorRole::experts || !change.source.factor.empty()) continue;
    const MatrixShape shape = change.source.shape_for(tensor);
    const std::string module = name.substr(0, name.rfind('.'));
    if ((change.whole = find(name)) != nullptr) change.whole->require_shape({shape.rows, shape.cols});
    if (name.ends_with(".bias") && (change.bias = find(module + ".lora_B.bias")) != nullptr)
      change.bias->require_shape({shape.cols});
    if (name.ends_with(".weight")) {
      change.transposed = by_name.contains(module + ".lora_embedding_A");
      change.down = find(module + (change.transposed ? ".lora_embedding_B" : ".lora_A.weight"));
      change.up = find(module + (change.transposed ? ".lora_embedding_A" : ".lora_B.weight"));
      if (!change.transposed && change.down != nullptr)
        change.magnitudes = find(module + ".lora_magnitude_vector");
    }
    if ((change.down == nullptr) != (change.up == nullptr))
      (change.down != nullptr ? change.down : change.up)->refuse("lacks its other half");
    if (change.down != nullptr) {
      const int64_t rank =
          std::max<int64_t>(1, change.down->bytes / bytes_of(type_of(*change.down), shape.cols));
      change.down->require_shape(change.transposed ? Dimensions{shape.cols, rank}
                                                   : Dimensions{rank, shape.cols});
      change.up->require_shape(change.transposed ? Dimensions{rank, shape.rows}
                                                 : Dimensions{shape.rows, rank});
      if (change.magnitudes != nullptr) change.magnitudes->require_shape({shape.rows});
      change.rank = static_cast<int>(rank);
      change.scale = scale_of(change.down->name, rank);
    } else if (change.bias != nullptr) {
      change.scale = changes_[replaced(tensor.name, ".bias", ".weight")].scale;
    }
    if (change.whole != nullptr || change.down != nullptr || change.bias != nullptr)
      changes_[tensor.name] = change;
  }
  for (const auto& [name, tensor] : files_.all()) {
    if (used.contains(&tensor) || is_of_encoder(name)) continue;
    tensor.refuse(
        name.find(".experts.") != std::string::npos ? "adapts routed experts, which is not supported"
                                                    : "fits no part of this model",
        ". Check that --model is the adapter's base, or merge the two with PEFT's merge_and_unload");
  }
}

const StoredTensor* Adapter::row_scales_of(const StoredTensor& tensor) const {
  return !is_peft() && bits_of(type_of(tensor)) == 8 ? &files_.at(tensor.name + "_scale") : nullptr;
}

Matrix Adapter::matrix_from(const StoredTensor& tensor, MatrixShape shape, bool transposed,
                            float scale) const {
  const std::vector<float> stored = tensor.floats();
  const StoredTensor* row_scales = row_scales_of(tensor);
  const std::vector<float> scales = row_scales != nullptr ? row_scales->floats() : std::vector<float>{1};
  const int64_t scaled_together = std::ssize(stored) / std::ssize(scales);
  std::vector<float> values(stored.size());
  for (int64_t i = 0; i < shape.elements(); ++i) {
    const int64_t at = transposed ? i % shape.cols * shape.rows + i / shape.cols : i;
    values[i] = scale * scales[at / scaled_together] * stored[at];
  }
  return encode_matrix(values, shape, {});
}

float Adapter::scale_of(const std::string& tensor_name, int64_t rank) const {
  if (!is_peft()) return 1;
  const std::string name = replaced(tensor_name, "base_model.model.", "");
  const std::string module = name.substr(0, name.rfind(".lora_"));
  Json alpha = settings_["lora_alpha"];
  const Json patterns = settings_["alpha_pattern"];
  for (const std::string& pattern : patterns.keys()) {
    try {
      if (std::regex_match(module, std::regex(concat(R"((.*\.)?()", pattern, ")"))))
        alpha = patterns[pattern];
    } catch (const std::regex_error&) {
      patterns[pattern].refuse("is not a regular expression");
    }
  }
  const auto size = static_cast<double>(rank);
  return static_cast<float>(alpha.number_or(8) /
                            (settings_["use_rslora"].flag_or(false) ? std::sqrt(size) : size));
}

LowRank Adapter::factors_of(const Change& change, MatrixShape stored) const {
  return {matrix_from(*change.down, {change.rank, stored.cols}, change.transposed),
          matrix_from(*change.up, {stored.rows, change.rank}, change.transposed, change.scale)};
}

bool Adapter::adds_low_rank(const TensorSpec& tensor) const {
  if (!changes(tensor.name) || tensor.role != TensorRole::dense) return false;
  const Change& change = changes_.at(tensor.name);
  return change.whole == nullptr && change.magnitudes == nullptr;
}

LowRank Adapter::low_rank(const TensorSpec& tensor) const {
  const Change& change = changes_.at(tensor.name);
  LowRank factors = factors_of(change, change.source.shape_for(tensor));
  factors.up = change.source.apply(factors.up);
  return factors;
}

Matrix Adapter::merged(const TensorSpec& tensor, const Matrix& base) const {
  const Change& change = changes_.at(tensor.name);
  const MatrixShape stored = change.source.shape_for(tensor);
  std::vector<float> values =
      floats_of(change.whole != nullptr ? change.source.apply(matrix_from(*change.whole, stored)) : base);
  const auto add = [&](const Matrix& more) {
    std::ranges::transform(values, floats_of(change.source.apply(more)), values.begin(), std::plus());
  };
  if (change.down != nullptr) add(product_of(factors_of(change, stored)));
  if (change.bias != nullptr) add(matrix_from(*change.bias, stored, false, change.scale));
  if (change.magnitudes != nullptr) {
    if (tensor.shape.cols != stored.cols) change.magnitudes->refuse("is not supported for this matrix");
    const std::vector<float> lengths =
        floats_of(change.source.apply(matrix_from(*change.magnitudes, {stored.rows, 1})));
    for (int64_t row = 0; row < tensor.shape.rows; ++row) {
      const std::span own(&values[row * stored.cols], stored.cols);
      const double length = std::sqrt(std::inner_product(own.begin(), own.end(), own.begin(), 0.0));
      for (float& value : own) value *= static_cast<float>(lengths[row] / length);
    }
  }
  return encode_matrix(values, tensor.shape, {});
}

}  // namespace hysparse
