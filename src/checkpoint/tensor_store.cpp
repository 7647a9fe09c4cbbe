#include "checkpoint/tensor_store.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/stored_sparse.h"

namespace hysparse {
namespace {

// Where a model that also sees or hears keeps a tensor of its language model, now and in older files.
std::vector<std::string> nested_names(const std::string& name) {
  const std::string model = "model.";
  if (!name.starts_with(model)) return {"language_model." + name};
  return {"model.language_model." + name.substr(model.size()), "language_model." + name};
}

bool same_bytes(const StoredTensor& one, const StoredTensor& other) {
  if (one.dtype != other.dtype || one.bytes != other.bytes) return false;
  for (int64_t done = 0; done < one.bytes; done += kResidentBytes) {
    const int64_t size = std::min(kResidentBytes, one.bytes - done);
    if (std::memcmp(one.file->borrow(one.offset + done, size).get(),
                    other.file->borrow(other.offset + done, size).get(), size) != 0) {
      return false;
    }
  }
  return true;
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
      scheme_(read_quantization_scheme(config_.whole)),
      files_(folder) {
  scheme_.sparsity = read_sparsity(config_.whole[kSparsityKey]);
  if (!config_.family->extra_file.empty()) files_.add_file(std::string(config_.family->extra_file));
}

bool TensorStore::has_own_head(const Plan& plan) const {
  const auto stored_name = [&](const char* name) {
    return source_of({name, TensorRole::embedding, {plan.vocab_size, plan.hidden}}).name;
  };
  const std::string head = stored_name(kHeadName);
  const std::string embeddings = stored_name(kEmbeddingsName);
  if (!has_matrix(files_, head)) return false;
  return !files_.has(head) || !files_.has(embeddings) || !same_bytes(files_.at(head), files_.at(embeddings));
}

bool TensorStore::has_drafter() const {
  return std::ranges::any_of(files_.all(),
                             [](const auto& tensor) { return tensor.first.starts_with(kDrafterPrefix); });
}

StoredMatrix TensorStore::open(const TensorSpec& tensor) const {
  std::vector<StoredMatrix> parts;
  for (const TensorPart& part : parts_of(tensor)) parts.push_back(open(part));
  return source_of(tensor).applied_to(std::move(parts), tensor.shape);
}

TensorSource TensorStore::source_of(const TensorSpec& tensor) const {
  TensorSource source = config_.locate(tensor);
  for (const std::string& name : nested_names(source.name)) {
    const bool split =
        tensor.role == TensorRole::experts && has_matrix(files_, split_experts(name, {2, 1}).front().name);
    if (split || has_matrix(files_, name)) source.name = name;
  }
  return source;
}

std::vector<TensorPart> TensorStore::parts_of(const TensorSpec& tensor) const {
  const TensorSource source = source_of(tensor);
  const std::string& name = source.name;
  const bool stored = has_matrix(files_, name);
  if (name.empty() || (tensor.optional && !stored)) return {};
  if (source.rearrange) return {{name, source.stored_shape}};
  if (!source.factor.empty()) return {{name, tensor.shape}, {source.factor, tensor.shape}};
  if (tensor.role == TensorRole::experts && !stored) {
    std::vector<TensorPart> parts = split_experts(name, tensor.shape);
    if (has_matrix(files_, parts.front().name)) return parts;
  }
  return {{name, tensor.shape, source.fused}};
}

}  // namespace hysparse
