#include "checkpoint/stored_mixture.h"

#include "base/codes.h"

namespace hysparse {
namespace {

// The columns that share one of its entries.
int width_of_entries(const StoredTensor& tensor, const char* dtype, MatrixShape shape) {
  const int64_t entries = tensor.dimensions.empty() ? 0 : tensor.dimensions.back();
  if (entries <= 0 || shape.cols % entries != 0)
    tensor.refuse("does not divide rows of ", shape.cols, " weights");
  tensor.require(dtype, {shape.total_rows(), entries});
  return static_cast<int>(shape.cols / entries);
}

std::vector<int8_t> bytes_in(const StoredTensor& tensor) {
  const auto data = tensor.data();
  const auto* first = reinterpret_cast<const int8_t*>(data.get());
  return {first, first + tensor.bytes};
}

}  // namespace

StoredMatrix open_mixture_codes(const Safetensors& files, const std::string& name, MatrixShape shape) {
  const StoredTensor& codes = files.at(name + "_codes");
  const StoredTensor& scales = files.at(name + "_scale");
  const StoredTensor& subscales = files.at(name + "_subscale");
  MatrixFormat format{.type = DType::int4,
                      .group = width_of_entries(scales, "BF16", shape),
                      .subgroup = width_of_entries(subscales, "I8", shape)};
  if (format.group % kCodeBlock != 0) scales.refuse("must have a scale for each multiple of 32 columns");
  if (format.subgroup != 16 && format.subgroup != 32)
    subscales.refuse("must have a byte for each 16 or 32 columns");
  for (const DType type : {DType::int5, DType::int6}) {
    if (codes.has_shape({shape.total_rows(), bytes_of(type, shape.cols)})) format.type = type;
  }
  codes.require("U8", {shape.total_rows(), bytes_of(format.type, shape.cols)});
  if (files.has(name + "_offset")) {
    format.offsets = Offsets::added;
    files.at(name + "_offset").require("BF16", scales.dimensions);
    files.at(name + "_suboffset").require("I8", subscales.dimensions);
  }
  return {format, [=, &files, &codes, &scales, &subscales] {
            Matrix matrix{shape, format, codes.data(), scales.floats(), {}, bytes_in(subscales)};
            if (format.offsets == Offsets::added) {
              matrix.offsets = files.at(name + "_offset").floats();
              matrix.suboffsets = bytes_in(files.at(name + "_suboffset"));
            }
            return matrix;
          }};
}

}  // namespace hysparse
