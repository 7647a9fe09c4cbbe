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

// An element's value is what is stored, times the scale of its group of columns in its row.
struct MatrixFormat {
  DType type = DType::f32;
  // 0 for the float types of 16 and 32 bits, which have no scales. Else the number of columns, or a
  // multiple of 32 that divides it.
  int group = 0;
  // A promise that lets a back end leave out the zeros. In a Matrix they are stored like any other value.
  Sparsity sparsity = Sparsity::none;
  int kept = 0;  // weights in each row, if sparse

  bool quantized() const { return group != 0; }
  bool sparse() const { return sparsity != Sparsity::none; }
  bool operator==(const MatrixFormat&) const = default;
};

// Weights in host memory, row-major, each row starting on a byte. `data` need not be aligned.
struct Matrix {
  MatrixShape shape;
  MatrixFormat format;
  std::shared_ptr<const std::byte> data;  // keeps a mapped file alive
  std::vector<float> scales;              // [total_rows, groups]; they may be negative

  int groups() const { return format.quantized() ? shape.cols / format.group : 0; }
  int64_t row_bytes() const { return bytes_of(format.type, shape.cols); }
  const std::byte* row(int64_t index) const { return data.get() + index * row_bytes(); }
  void decode_row(int64_t index, float* values) const;
};

// Stores floats in a format, choosing the scales. Scales are exact in bf16.
Matrix encode_matrix(std::span<const float> values, MatrixShape shape, MatrixFormat format);
Matrix convert_matrix(const Matrix& source, MatrixFormat format);

// The rows of all the parts in turn, as a matrix of this shape.
Matrix stack_rows(std::span<const Matrix> parts, MatrixShape shape);

// Seeded values of mean zero and this standard deviation.
Matrix random_matrix(MatrixShape shape, MatrixFormat format, float deviation, uint64_t seed);

}  // namespace hysparse
