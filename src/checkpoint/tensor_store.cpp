#include "checkpoint/tensor_store.h"

namespace hysparse {
namespace {

// Where a model that also sees or hears keeps a tensor of its language model, now and in older files.
std::vector<std::string> nested_names(const std::string& name) {
  const std::string model = "model.";
  if (!name.starts_with(model)) return {"language_model." + name};
  return {"model.language_model." + name.substr(model.size()), "language_model." + name};
}

}  // namespace

std::vector<TensorPart> split_experts(const std::string& fused_name, MatrixShape shape) {
  const std::string prefix = fused_name.substr(0, fused_name.rfind('.') + 1);
  std::vector<TensorPart> parts;
  for (int expert = 0; expert < shape.count; ++expert) {
    const auto add = [&](const char* projection, int rows) {
      parts.push_back({prefix + std::to_string(expert) + projection, {rows, shape.cols}});
    };
    if (fused_name.ends_with("down_proj")) {
      add(".down_proj.weight", shape.rows);
    } else {
      add(".gate_proj.weight", shape.rows / 2);
      add(".up_proj.weight", shape.rows / 2);
    }
  }
  return parts;
}

TensorStore::TensorStore(const std::filesystem::path& folder)
    : config_(Json::load(folder / "config.json")),
      scheme_(read_quantization_scheme(config_.whole["quantization_config"])),
      files_(folder) {
  scheme_.sparsity = read_sparsity(config_.whole[kSparsityKey]);
  if (!config_.family->extra_file.empty()) files_.add_file(std::string(config_.family->extra_file));
}

TensorSource TensorStore::source_of(const TensorSpec& tensor) const {
  const auto locate = config_.family->locate;
  TensorSource source = locate != nullptr ? locate(config_.text, tensor) : TensorSource{tensor.name};
  for (const std::string& name : nested_names(source.name)) {
    const bool split = tensor.role == TensorRole::experts &&
                       StoredMatrix::exists(files_, split_experts(name, {2, 1}).front().name);
    if (split || StoredMatrix::exists(files_, name)) source.name = name;
  }
  return source;
}

std::vector<TensorPart> TensorStore::parts_of(const TensorSpec& tensor) const {
  const TensorSource source = source_of(tensor);
  const std::string& name = source.name;
  const bool stored = StoredMatrix::exists(files_, name);
  if (name.empty() || (tensor.optional && !stored)) return {};
  if (source.rearrange) return {{name, source.stored_shape}};
  if (!source.factor.empty()) return {{name, tensor.shape}, {source.factor, tensor.shape}};
  if (tensor.role == TensorRole::experts && !stored) {
    std::vector<TensorPart> parts = split_experts(name, tensor.shape);
    if (StoredMatrix::exists(files_, parts.front().name)) return parts;
  }
  return {{name, tensor.shape, source.fused}};
}

}  // namespace hysparse
