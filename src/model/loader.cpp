#include "model/loader.h"

#include <array>
#include <cmath>
#include <utility>

#include "base/rearranging.h"
#include "base/units.h"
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
  const int64_t in_int8 = expected_bytes({Quantization::int8, Quantization::int8});
  const int64_t in_int4 = expected_bytes({Quantization::int4, Quantization::int4});
  fail(ErrorKind::out_of_memory, "out of memory: the weights need ", readable_bytes(needed),
       " but the device has ", readable_bytes(available), " free",
       in_int4 < in_int8 ? concat("; with --quantize they would take ", readable_bytes(in_int8),
                                  " in int8 and ", readable_bytes(in_int4), " in int4")
                         : "");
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
  if (matrices_.contains(name)) return matrices_[name];
  MatrixShape shape = tensor->shape;
  if (!lower.empty()) shape.rows *= 2;
  if (checkpoint_ == nullptr) {
    const MatrixFormat format =
        format_for(*tensor, is_for_skipping(use) ? without_mixture(formats_) : formats_, {DType::bf16});
    // Embeddings of unit size keep the rows distinct through all the layers.
    return keep(name,
                backend_.random_weight(shape, format, use, use == WeightUse::table ? 1 : deviation_for(shape),
                                       seed_for(name)));
  }
  Matrix stored = checkpoint_->read(*tensor);
  if (!lower.empty())
    stored = stack_rows(std::array{std::move(stored), checkpoint_->read(tensors_.at(lower))}, shape);
  if (!stored.order.empty()) stored = convert_matrix(stored, {});
  return keep(name, backend_.prepare(formatted(*tensor, std::move(stored), use), use));
}

bool Loader::needs_extras(const std::string& name) const {
  const TensorSpec* tensor = find(name);
  return tensor != nullptr && checkpoint_ != nullptr &&
         (checkpoint_->has_low_rank(*tensor) || checkpoint_->is_reordered(*tensor));
}

// That saves three launches a product, and rounds no more than activations are rounded. Another adapter's
// changes may be so small that it would lose them.
bool Loader::merges_into_bf16(const TensorSpec& tensor) const {
  return checkpoint_->is_student() && backend_.traits().activation_type == DType::bf16 &&
         format_for(tensor, formats_, checkpoint_->format_of(tensor)) == MatrixFormat{DType::bf16};
}

const Weight* Loader::linear(const std::string& name) {
  if (matrices_.contains(name) || !needs_extras(name)) return matrix(name);
  const TensorSpec& tensor = tensors_.at(name);
  if (merges_into_bf16(tensor))
    return keep(
        name, backend_.prepare(convert_matrix(checkpoint_->read(tensor), {DType::bf16}), WeightUse::product));
  const bool low_rank = checkpoint_->has_low_rank(tensor);
  Matrix stored = formatted(tensor, low_rank ? checkpoint_->read_base(tensor) : checkpoint_->read(tensor),
                            WeightUse::product);
  Extras extras;
  if (!stored.order.empty()) extras.order = put(std::exchange(stored.order, {}));
  if (low_rank) {
    const LowRank factors = checkpoint_->low_rank(tensor);
    extras.down = put(factors.down);
    extras.up = put(factors.up);
  }
  const Weight* weight = keep(name, backend_.prepare(stored, WeightUse::product));
  owner_.extras[weight] = extras;
  return weight;
}

Matrix Loader::formatted(const TensorSpec& tensor, Matrix stored, WeightUse use) const {
  const bool skips = is_for_skipping(use);
  const MatrixFormat format = format_for(tensor, skips ? without_mixture(formats_) : formats_, stored.format);
  if (format != stored.format) stored = convert_matrix(stored, format);
  if (!skips) return stored;
  if (const std::optional<MatrixFormat> simple = simple_format_for(format))
    return widen_matrix(stored, *simple);
  fail(ErrorKind::invalid_argument, "the policy skips neurons, which ", tensor.name,
       " does not allow: it has offsets, or a scale for every 16 weights. Take activation_threshold and "
       "top_k_share out of the policy, "
       "or use weights in floats, Q8_0, Q5_0, Q4_0 or IQ4");
}

const Weight* Loader::keep(const std::string& name, const std::shared_ptr<const Weight>& weight) {
  owner_.names[weight.get()] = name;
  return matrices_[name] = own(weight, matrix_bytes(weight->shape(), weight->format()));
}

Projection Loader::projection(const std::string& name) {
  return {linear(name + "_proj.weight"), vector(name + "_proj.bias"), vector(name + "_norm.weight")};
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

int64_t Loader::expected_bytes(const WeightFormats& formats) const {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors_) {
    const MatrixFormat stored =
        checkpoint_ != nullptr ? checkpoint_->format_of(tensor) : MatrixFormat{DType::bf16};
    bytes += matrix_bytes(tensor.shape, format_for(tensor, formats, stored));
  }
  return bytes;
}

}  // namespace hysparse
