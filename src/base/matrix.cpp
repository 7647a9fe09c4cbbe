#include "base/matrix.h"

#include <algorithm>
#include <cmath>

#include "base/codes.h"
#include "base/parallel.h"
#include "base/scale_search.h"

namespace hysparse {
namespace {

// Narrow integers map the extreme to their lowest level, so that all levels are of use.
float choose_scale(DType type, std::span<const float> group) {
  const float extreme = *std::max_element(group.begin(), group.end(),
                                          [](float a, float b) { return std::fabs(a) < std::fabs(b); });
  const float largest = type == DType::fp8 ? 448 : type == DType::fp4 ? 6 : 127;
  const auto centre = static_cast<float>(centre_of(type));
  const float rounded = round_to(DType::bf16, centre != 0 ? extreme / -centre : std::fabs(extreme) / largest);
  return std::isnormal(rounded) ? rounded : 1;
}

template <typename FillRow>
Matrix build_matrix(MatrixShape shape, MatrixFormat format, FillRow fill_row) {
  Matrix matrix{shape, format};
  std::byte* data = matrix.allocate();
  const int groups = matrix.groups();
  in_parallel(shape.total_rows(), shape.cols, [&](int64_t first, int64_t end) {
    std::vector<float> values(shape.cols);
    for (int64_t row = first; row < end; ++row) {
      fill_row(row, values.data());
      if (format.subgroup != 0) search_factors(matrix, row, values);
      for (int64_t index = 0; format.subgroup == 0 && index < groups; ++index) {
        const auto group = std::span(values).subspan(index * format.group, format.group);
        const float scale = matrix.scales[row * groups + index] = choose_scale(format.type, group);
        for (float& value : group) value /= scale;
      }
      encode(format.type, values.data(), shape.cols, data + row * matrix.row_bytes());
    }
  });
  return matrix;
}

}  // namespace

void Matrix::decode_row(int64_t index, float* values) const {
  decode(format.type, row(index), shape.cols, values);
  const int run = format.subgroup != 0 ? format.subgroup : format.group;
  for (int first = 0; run != 0 && first < shape.cols; first += run) {
    const int64_t group = index * groups() + first / format.group;
    const int64_t subgroup = index * subgroups() + first / run;
    float scale = 1;
    if (format.subgroup != 0) decode(format.subscale_type(), &subscales[subgroup], 1, &scale);
    scale *= scales[group];
    const std::span own(values + first, run);
    if (format.offsets == Offsets::added) {
      const float offset =
          offsets[group] * static_cast<float>(format.subgroup != 0 ? suboffsets[subgroup] : 1);
      for (float& value : own) value = (value + static_cast<float>(centre_of(format.type))) * scale + offset;
    } else {
      const float zero = format.offsets == Offsets::zero_points ? offsets[group] : 0;
      for (float& value : own) value = (value - zero) * scale;
    }
  }
  if (order.empty()) return;
  const std::vector<float> stored(values, values + shape.cols);
  for (int col = 0; col < shape.cols; ++col) values[order[col]] = stored[col];
}

std::byte* Matrix::allocate() {
  const int64_t rows = shape.total_rows();
  scales.resize(rows * groups());
  offsets.resize(format.offsets != Offsets::none ? scales.size() : 0);
  subscales.resize(rows * subgroups());
  suboffsets.resize(format.offsets == Offsets::added ? subscales.size() : 0);
  const auto bytes = std::make_shared<std::vector<std::byte>>(rows * row_bytes());
  data = {bytes, bytes->data()};
  return bytes->data();
}

std::vector<float> floats_of(const Matrix& matrix) {
  std::vector<float> values(matrix.shape.elements());
  for (int64_t row = 0; row < matrix.shape.total_rows(); ++row)
    matrix.decode_row(row, &values[row * matrix.shape.cols]);
  return values;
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

Matrix random_matrix(MatrixShape shape, MatrixFormat format, float deviation, uint64_t seed) {
  const float width = deviation * std::sqrt(12.0F);
  return build_matrix(shape, format, [&](int64_t row, float* target) {
    for (int col = 0; col < shape.cols; ++col) {
      target[col] = (random_unit(seed, row * shape.cols + col) - 0.5F) * width;
    }
  });
}

}  // namespace hysparse
