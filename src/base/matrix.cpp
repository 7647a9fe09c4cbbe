#include "base/matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace hysparse {
namespace {

std::shared_ptr<std::byte> allocate_rows(const Matrix& matrix) {
  auto bytes = std::make_shared<std::vector<std::byte>>(matrix.shape.total_rows() * matrix.row_bytes());
  return {bytes, bytes->data()};
}

float choose_scale(DType type, std::span<const float> group) {
  const float extreme = *std::max_element(group.begin(), group.end(),
                                          [](float a, float b) { return std::fabs(a) < std::fabs(b); });
  // INT4 maps the extreme to -8, so that all sixteen levels are of use.
  const float largest = type == DType::int8 ? 127 : type == DType::fp4 ? 6 : 448;
  const float scale = type == DType::int4 ? extreme / -8 : std::fabs(extreme) / largest;
  const float rounded = round_to(DType::bf16, scale);
  return std::isnormal(rounded) ? rounded : 1;
}

template <typename FillRow>
Matrix build_matrix(MatrixShape shape, MatrixFormat format, FillRow fill_row) {
  Matrix matrix{shape, format, nullptr, {}};
  const auto data = allocate_rows(matrix);
  matrix.data = data;
  matrix.scales.reserve(shape.total_rows() * matrix.groups());
  std::vector<float> values(shape.cols);
  for (int64_t row = 0; row < shape.total_rows(); ++row) {
    fill_row(row, values.data());
    for (int64_t index = 0; index < matrix.groups(); ++index) {
      const auto group = std::span(values).subspan(index * format.group, format.group);
      const float scale = matrix.scales.emplace_back(choose_scale(format.type, group));
      for (float& value : group) value /= scale;
    }
    encode(format.type, values.data(), shape.cols, data.get() + row * matrix.row_bytes());
  }
  return matrix;
}

}  // namespace

void Matrix::decode_row(int64_t index, float* values) const {
  decode(format.type, row(index), shape.cols, values);
  for (int group = 0; group < groups(); ++group) {
    const float scale = scales[index * groups() + group];
    for (int col = group * format.group; col < (group + 1) * format.group; ++col) values[col] *= scale;
  }
}

Matrix encode_matrix(std::span<const float> values, MatrixShape shape, MatrixFormat format) {
  return build_matrix(shape, format, [&](int64_t row, float* target) {
    std::copy_n(values.begin() + row * shape.cols, shape.cols, target);
  });
}

Matrix convert_matrix(const Matrix& source, MatrixFormat format) {
  if (source.format == format) return source;
  return build_matrix(source.shape, format,
                      [&](int64_t row, float* target) { source.decode_row(row, target); });
}

Matrix stack_rows(std::span<const Matrix> parts, MatrixShape shape) {
  const bool alike = std::all_of(parts.begin(), parts.end(),
                                 [&](const Matrix& part) { return part.format == parts[0].format; });
  Matrix stacked{shape, alike ? parts[0].format : MatrixFormat{}, nullptr, {}};
  const auto data = allocate_rows(stacked);
  stacked.data = data;
  std::byte* next = data.get();
  for (const Matrix& original : parts) {
    const Matrix part = convert_matrix(original, stacked.format);
    next = std::copy_n(part.data.get(), part.shape.total_rows() * part.row_bytes(), next);
    stacked.scales.insert(stacked.scales.end(), part.scales.begin(), part.scales.end());
  }
  return stacked;
}

Matrix random_matrix(MatrixShape shape, MatrixFormat format, float deviation, uint64_t seed) {
  const float width = deviation * std::sqrt(12.0F);
  return build_matrix(shape, format, [&](int64_t row, float* target) {
    for (int col = 0; col < shape.cols; ++col) {
      target[col] = (random_unit(seed, row * shape.cols + col) - 0.5F) * width;
    }
  });
}

}  // namespace hysparse
