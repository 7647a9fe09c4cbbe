#include "model/loader.h"

#include <array>
#include <cmath>

#include "base/units.h"
#include "checkpoint/stored_matrix.h"
#include "plan/cost.h"
#include "plan/entries.h"

namespace hysparse {
namespace {

float deviation_for(MatrixShape shape) { return 1 / std::sqrt(static_cast<float>(shape.cols)); }

// By name, so that random weights are the same in each part.
uint64_t seed_for(const std::string& name) {
  uint64_t seed = 0;
  for (const char letter : name) seed = random_bits(seed, static_cast<unsigned char>(letter));
  return seed;
}

}  // namespace

Loader::Loader(Backend& backend, const Plan& plan, const Checkpoint* checkpoint, const WeightFormats& formats,
               ModelPart part, ModelWeights& owner)
    : backend_(backend), checkpoint_(checkpoint), formats_(formats), owner_(owner) {
  for (const TensorSpec& tensor : tensors_of(plan)) tensors_.emplace(tensor.name, tensor);
  if (part == ModelPart::whole) return;
  const std::set<std::string> wanted = entry_tensors(plan);
  std::erase_if(tensors_, [&](const auto& tensor) { return !wanted.contains(tensor.first); });
}

void Loader::check_room() const {
  const int64_t needed = expected_bytes(formats_);
  const int64_t available = backend_.free_bytes();
  if (needed <= available) return;
  fail(ErrorKind::out_of_memory, "out of memory: the weights need ", readable_bytes(needed),
       " but the device has ", readable_bytes(available), " free; with --quantize they would take ",
       readable_bytes(expected_bytes({Quantization::int8, Quantization::int8})), " in int8 and ",
       readable_bytes(expected_bytes({Quantization::int4, Quantization::int4})), " in int4");
}

const Weight* Loader::put(const Matrix& matrix) {
  if (!matrix.data) return nullptr;
  const std::shared_ptr<const Weight> weight = backend_.prepare(matrix, WeightUse::product);
  return own(weight, matrix_bytes(matrix.shape, weight->format()));
}

const float* Loader::vector(const std::string& name) {
  const TensorSpec* tensor = find(name);
  if (tensor == nullptr) return nullptr;
  const MatrixShape shape = tensor->shape;
  if (checkpoint_ != nullptr) return put(floats_of(checkpoint_->read(*tensor)));
  if (shape.rows > 1) return put(floats_of(random_matrix(shape, {}, deviation_for(shape), seed_for(name))));
  return put(std::vector<float>(shape.cols, tensor->role == TensorRole::norm ? 1 : 0));
}

const Weight* Loader::matrix(const std::string& name, WeightUse use, const std::string& lower) {
  const TensorSpec* tensor = find(name);
  if (tensor == nullptr) return nullptr;
  const Weight*& loaded = matrices_[name];
  if (loaded != nullptr) return loaded;
  MatrixShape shape = tensor->shape;
  if (!lower.empty()) shape.rows *= 2;
  std::shared_ptr<const Weight> weight;
  if (checkpoint_ == nullptr) {
    // Embeddings of unit size keep the rows distinct through all the layers.
    weight = backend_.random_weight(shape, format_for(*tensor, formats_, {DType::bf16}), use,
                                    use == WeightUse::table ? 1 : deviation_for(shape), seed_for(name));
  } else {
    Matrix stored = checkpoint_->read(*tensor);
    if (!lower.empty()) stored = stack_rows(std::array{stored, checkpoint_->read(tensors_.at(lower))}, shape);
    weight = backend_.prepare(convert_matrix(stored, format_for(*tensor, formats_, stored.format)), use);
  }
  owner_.names[weight.get()] = name;
  return loaded = own(weight, matrix_bytes(shape, weight->format()));
}

Projection Loader::projection(const std::string& name) {
  return {matrix(name + "_proj.weight"), vector(name + "_proj.bias"), vector(name + "_norm.weight")};
}

Junction Loader::junction(const std::string& prefix, JunctionNames names) {
  const std::string name = prefix + names.prefix;
  return {vector(name + "_mix.weight"), vector(name + "_mix.bias"),
          vector(prefix + names.input_norm + ".weight"), vector(name + "_output_norm.weight"),
          vector(name + "_query")};
}

const TensorSpec* Loader::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

// One tensor of each role stands for the others' stored type and sparsity, so that little is read.
int64_t Loader::expected_bytes(const WeightFormats& formats) const {
  std::map<TensorRole, Matrix> examples;
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors_) {
    const auto [found, is_first] = examples.try_emplace(tensor.role, Matrix{tensor.shape, {DType::bf16}});
    Matrix& example = found->second;
    if (is_first && checkpoint_ != nullptr) example.format = checkpoint_->read(tensor).format;
    const auto kept = static_cast<int>(int64_t{example.format.kept} * tensor.shape.cols / example.shape.cols);
    const MatrixFormat stored{example.format.type, 0, example.format.sparsity, kept};
    bytes += matrix_bytes(tensor.shape, format_for(tensor, formats, stored));
  }
  return bytes;
}

}  // namespace hysparse
