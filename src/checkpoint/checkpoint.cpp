#include "checkpoint/checkpoint.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "checkpoint/gguf/store.h"
#include "checkpoint/student.h"
#include "checkpoint/tensor_store.h"
#include "checkpoint/unsupported.h"

namespace hysparse {
namespace {

uint64_t hash_text(const std::string& text, uint64_t seed) {
  return XXH3_64bits_withSeed(text.data(), text.size(), seed);
}

uint64_t hash_tensors(const StoredTensors& tensors, uint64_t hash) {
  for (const auto& [name, tensor] : tensors) {
    hash = hash_text(name + tensor.dtype, hash);
    for (int64_t done = 0; done < tensor.bytes; done += kResidentBytes) {
      const int64_t size = std::min(kResidentBytes, tensor.bytes - done);
      hash = XXH3_64bits_withSeed(tensor.file->borrow(tensor.offset + done, size).get(), size, hash);
    }
  }
  return hash;
}

uint64_t with_adapter(const Adapter* adapter, uint64_t hash) {
  return adapter != nullptr ? hash_tensors(adapter->stored(), hash_text(adapter->settings().dump(), hash))
                            : hash;
}

std::unique_ptr<TensorReader> open_reader(const std::string& model, const Plan& plan) {
  if (gguf::is_gguf(model)) return std::make_unique<gguf::Store>(model, plan);
  if (std::error_code ignored; !std::filesystem::is_directory(model, ignored))
    fail(ErrorKind::checkpoint, model, " is not a checkpoint folder or a GGUF, so it has no weights");
  refuse_other_forms(model);
  return std::make_unique<TensorStore>(model);
}

}  // namespace

Checkpoint::Checkpoint(const std::string& model, Plan described, const std::string& lora,
                       const std::string& student)
    : plan_(std::move(described)), files_(open_reader(model, plan_)) {
  plan_.tied_embeddings = plan_.tied_embeddings && !files_->has_own_head(plan_);
  if (!files_->has_drafter()) plan_.drafter.reset();
  for (const TensorSpec& tensor : tensors_of(plan_)) tensors_.emplace(tensor.name, files_->open(tensor));
  files_->check_unused();
  if (!lora.empty()) add_adapter(lora);
  if (!student.empty()) add_student(student);
}

void Checkpoint::add_adapter(const std::string& folder) {
  Plan untied = plan_;
  untied.tied_embeddings = false;
  adapter_ = std::make_unique<Adapter>(folder, files_->config(), tensors_of(untied));
  // An adapter's changes to the two need not agree.
  if (plan_.tied_embeddings && (adapter_->changes(kEmbeddingsName) || adapter_->changes(kHeadName))) {
    tensors_.emplace(kHeadName, tensors_.at(kEmbeddingsName));
    plan_ = untied;
  }
}

void Checkpoint::add_student(const std::string& folder) {
  if (adapter_) fail(ErrorKind::invalid_argument, "an adapter cannot be applied to a student");
  plan_ = student_plan(plan_, folder);
  const std::vector<TensorSpec> tensors = tensors_of(plan_);
  adapter_ = open_student(folder, files_->config(), tensors, tensors_.at(kLastNormName).read());
  for (const TensorSpec& tensor : tensors) {
    if (tensors_.contains(tensor.name)) continue;
    if (!adapter_->replaces(tensor.name))
      fail(ErrorKind::checkpoint, folder, ": tensor ", tensor.name, " is missing");
    tensors_.emplace(tensor.name, TensorSource().applied_to({}, tensor.shape));
  }
}

Checkpoint::~Checkpoint() = default;

MatrixFormat Checkpoint::format_of(const TensorSpec& tensor) const {
  const bool merges = adapter_ && adapter_->changes(tensor.name) && !has_low_rank(tensor);
  return merges ? MatrixFormat{} : tensors_.at(tensor.name).format;
}

Matrix Checkpoint::read(const TensorSpec& tensor) const {
  Matrix base = read_base(tensor);
  return adapter_ && adapter_->changes(tensor.name) ? adapter_->merged(tensor, base) : std::move(base);
}

Matrix Checkpoint::read_base(const TensorSpec& tensor) const { return tensors_.at(tensor.name).read(); }

uint64_t Checkpoint::fingerprint() const {
  uint64_t hash = hash_text(files_->config().whole.dump(), 0);
  // An override changes them without changing any file.
  for (const Rotation& rotation : plan_.rotations) {
    hash =
        XXH3_64bits_withSeed(rotation.frequencies.data(), rotation.frequencies.size() * sizeof(double), hash);
    hash = XXH3_64bits_withSeed(&rotation.amplitude, sizeof(double), hash);
  }
  return with_adapter(adapter_.get(), hash_tensors(files_->stored(), hash));
}

uint64_t Checkpoint::norm_fingerprint() const {
  const StoredMatrix& norm = tensors_.at(plan_.residual_blocks ? "model.output_query" : kLastNormName);
  // Files keep it in any of three types, which agree to this precision.
  const Matrix rounded = encode_matrix(floats_of(norm.read()), {1, plan_.hidden}, {DType::bf16});
  return with_adapter(adapter_.get(), XXH3_64bits(rounded.data.get(), bytes_of(DType::bf16, plan_.hidden)));
}

}  // namespace hysparse
