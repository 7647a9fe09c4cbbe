#include "checkpoint/checkpoint.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "checkpoint/tensor_store.h"

namespace hysparse {
namespace {

Matrix apply_source(Matrix matrix, const TensorSource& source) {
  if (source.scale == 1 && source.offset == 0) return matrix;
  if (matrix.format.quantized() && source.offset == 0) {
    for (float& scale : matrix.scales) scale *= source.scale;
    return matrix;
  }
  std::vector<float> values = floats_of(matrix);
  for (float& value : values) value = value * source.scale + source.offset;
  return encode_matrix(values, matrix.shape, {});
}

Matrix product_of(const Matrix& left, const Matrix& right) {
  std::vector<float> values = floats_of(left);
  std::ranges::transform(values, floats_of(right), values.begin(), std::multiplies());
  return encode_matrix(values, left.shape, {});
}

// Of a tensor's bytes, so many are in memory at a time.
constexpr int64_t kResident = 16 << 20;

bool same_bytes(const StoredTensor& one, const StoredTensor& other) {
  if (one.dtype != other.dtype || one.bytes != other.bytes) return false;
  for (int64_t done = 0; done < one.bytes; done += kResident) {
    const int64_t size = std::min(kResident, one.bytes - done);
    if (std::memcmp(one.file->borrow(one.offset + done, size).get(),
                    other.file->borrow(other.offset + done, size).get(), size) != 0) {
      return false;
    }
  }
  return true;
}

uint64_t hash_text(const std::string& text, uint64_t seed) {
  return XXH3_64bits_withSeed(text.data(), text.size(), seed);
}

}  // namespace

Checkpoint::Checkpoint(const std::string& folder, Plan described) : plan_(std::move(described)) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(folder, ignored)) {
    fail(ErrorKind::checkpoint, folder, " is not a checkpoint folder, so it has no weights");
  }
  files_ = std::make_unique<TensorStore>(folder);
  plan_.tied_embeddings = plan_.tied_embeddings && !has_own_head();
  const auto drafts = [](const auto& tensor) { return tensor.first.starts_with(kDrafterPrefix); };
  if (std::ranges::none_of(files_->files().all(), drafts)) plan_.drafter.reset();
  for (const TensorSpec& tensor : tensors_of(plan_)) {
    for (const TensorPart& part : files_->parts_of(tensor)) files_->open(part);
  }
}

Checkpoint::~Checkpoint() = default;

Matrix Checkpoint::read(const TensorSpec& tensor) const {
  std::vector<Matrix> parts;
  for (const TensorPart& part : files_->parts_of(tensor)) parts.push_back(files_->open(part).read());
  const TensorSource source = files_->source_of(tensor);
  if (parts.empty())
    parts.push_back(encode_matrix(std::vector<float>(tensor.shape.elements()), tensor.shape, {}));
  if (!source.factor.empty())
    return product_of(apply_source(parts[0], source), apply_source(parts[1], source));
  Matrix matrix = parts.size() == 1 ? std::move(parts.front()) : stack_rows(parts, tensor.shape);
  return apply_source(source.rearrange ? source.rearrange(matrix) : std::move(matrix), source);
}

bool Checkpoint::has_own_head() const {
  const auto stored_name = [&](const char* name) {
    return files_->source_of({name, TensorRole::embedding, {plan_.vocab_size, plan_.hidden}}).name;
  };
  const std::string head = stored_name("lm_head.weight");
  const std::string embeddings = stored_name("model.embed_tokens.weight");
  const Safetensors& files = files_->files();
  if (!StoredMatrix::exists(files, head)) return false;
  return !files.has(head) || !files.has(embeddings) || !same_bytes(files.at(head), files.at(embeddings));
}

uint64_t Checkpoint::fingerprint() const {
  uint64_t hash = hash_text(files_->config().whole.dump(), 0);
  // An override changes them without changing any file.
  for (const Rotation& rotation : plan_.rotations) {
    hash =
        XXH3_64bits_withSeed(rotation.frequencies.data(), rotation.frequencies.size() * sizeof(double), hash);
    hash = XXH3_64bits_withSeed(&rotation.amplitude, sizeof(double), hash);
  }
  for (const auto& [name, tensor] : files_->files().all()) {
    hash = hash_text(name + tensor.dtype, hash);
    for (int64_t done = 0; done < tensor.bytes; done += kResident) {
      const int64_t size = std::min(kResident, tensor.bytes - done);
      hash = XXH3_64bits_withSeed(tensor.file->borrow(tensor.offset + done, size).get(), size, hash);
    }
  }
  return hash;
}

}  // namespace hysparse
