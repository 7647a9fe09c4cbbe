#include "checkpoint/stored_tensor.h"

namespace hysparse {
namespace {

Dimensions without_ones(Dimensions dimensions) {
  std::erase(dimensions, 1);
  return dimensions;
}

}  // namespace

std::string list_of(const Dimensions& dimensions) {
  std::string text;
  for (const int64_t size : dimensions) text += concat(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

DType type_of(const StoredTensor& tensor) {
  if (tensor.dtype == "F32") return DType::f32;
  if (tensor.dtype == "F16") return DType::f16;
  if (tensor.dtype == "BF16") return DType::bf16;
  if (tensor.dtype == "F8_E4M3") return DType::fp8;
  if (tensor.dtype == "I8") return DType::int8;
  tensor.refuse("has the type ", printable(tensor.dtype), ", which is not supported");
}

std::vector<float> StoredTensor::floats() const {
  std::vector<float> values(bytes / bytes_of(type_of(*this), 1));
  decode(type_of(*this), data().get(), std::ssize(values), values.data());
  return values;
}

bool StoredTensor::has_shape(const Dimensions& wanted) const {
  return without_ones(dimensions) == without_ones(wanted);
}

void StoredTensor::require_shape(const Dimensions& wanted) const {
  if (has_shape(wanted)) return;
  refuse("has the shape ", list_of(dimensions), ", but the model's settings imply ",
         list_of(without_ones(wanted)));
}

void StoredTensor::require(const std::string& type, const Dimensions& wanted) const {
  if (dtype != type) refuse("must have the type ", type);
  require_shape(wanted);
}

}  // namespace hysparse
