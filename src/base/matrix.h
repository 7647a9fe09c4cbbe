#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/dtype.h"
#include "base/integers.h"

namespace hysparse {

// `count` matrices of [rows, cols], that is [out, in]. Only experts have more than one.
struct MatrixShape {
  int rows = 0;
  int cols = 0;
  int count = 1;

  int64_t total_rows() const { return int64_t{count} * rows; }
  int64_t elements() const { return total_rows() * cols; }
  bool operator==(const MatrixShape&) const = default;
};

constexpr int kMxfp4Group = 32;

// Where a pruned matrix may have weights that are not zero. See base/sparsity.h.
enum class Sparsity { none, two_of_four, four_of_eight, blocks };

// How an element's value follows from what is stored. Only the integer types have offsets.
enum class Offsets {
  none,         // stored * scale
  zero_points,  // (stored - offset) * scale, where the offset fits in INT8
  added,        // (stored + centre_of(type)) * scale + offset
};

struct MatrixFormat {
  DType type = DType::f32;
  // The columns of a row that share a scale and an offset: all, or a multiple of 32 that divides them.
  // 0 for the float types of 16 and 32 bits, which have no scales.
  int group = 0;
  // A promise that lets a back end leave out the zeros. In a Matrix they are stored like any other value.
  Sparsity sparsity = Sparsity::none;
  int kept = 0;  // weights in each row, if sparse
  // If 16 or 32, so many columns share a byte that multiplies the scale, and one that multiplies an added
  // offset. The bytes are INT8, but E4M3 beside FP4. Not with zero points or FP8.
  int subgroup = 0;
  Offsets offsets = Offsets::none;

  bool quantized() const { return group != 0; }
  bool sparse() const { return sparsity != Sparsity::none; }
  // Whether it is floats, or FP8, INT8 or INT4 times a scale, which every kernel reads.
  bool simple() const {
    return subgroup == 0 && offsets == Offsets::none && (bits_of(type) >= 8 || type == DType::int4);
  }
  DType subscale_type() const { return type == DType::fp4 ? DType::fp8 : DType::int8; }
  bool operator==(const MatrixFormat&) const = default;
};

// Weights in host memory, row-major, each row starting on a byte. `data` need not be aligned.
struct Matrix {
  MatrixShape shape;
  MatrixFormat format;
  std::shared_ptr<const std::byte> data;  // keeps a mapped file alive
  std::vector<float> scales;              // [total_rows, groups]; they may be negative
  std::vector<float> offsets;
  std::vector<int8_t> subscales;  // [total_rows, subgroups]
  std::vector<int8_t> suboffsets;
  // If the columns are stored in another order, which one each is. Back ends take no such matrix.
  std::vector<int32_t> order;

  int groups() const { return format.quantized() ? shape.cols / format.group : 0; }
  int subgroups() const { return format.subgroup != 0 ? shape.cols / format.subgroup : 0; }
  int64_t row_bytes() const { return bytes_of(format.type, shape.cols); }
  const std::byte* row(int64_t index) const { return data.get() + index * row_bytes(); }
  void decode_row(int64_t index, float* values) const;

  // Gives it zeroed memory for all that its shape and format need, and returns the rows'.
  std::byte* allocate();
};

std::vector<float> floats_of(const Matrix& matrix);

// Stores floats in a format, choosing the scales, which are exact in bf16. Only formats with subgroups
// get offsets, and they must be of INT4 to INT6.
Matrix encode_matrix(std::span<const float> values, MatrixShape shape, MatrixFormat format);
Matrix convert_matrix(const Matrix& source, MatrixFormat format);

// Seeded values of mean zero and this standard deviation.
Matrix random_matrix(MatrixShape shape, MatrixFormat format, float deviation, uint64_t seed);

}  // namespace hysparse
