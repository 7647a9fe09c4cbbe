// Patterns of zeros. Each divides a matrix into square cells, and keeps equally many in every window along a
// row of cells.
#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "base/matrix.h"

namespace hysparse {

constexpr int kSparseBlockSide = 4;
constexpr int kSparseChunk = 32;  // a sparse matrix has a multiple of these columns

struct SparseCells {
  int side = 1;
  int count = 0;   // in a row
  int window = 0;  // cells
  int kept = 0;    // cells in a window
};

SparseCells cells_of(MatrixFormat format, int cols);

// Of a bit for each cell; 0 for a dense matrix.
int64_t mask_bytes(MatrixShape shape, MatrixFormat format);

// Whether a matrix of this shape can take every pattern.
bool can_be_sparse(MatrixShape shape);

// `values` must be bf16 or INT4. The share of `zeros` matters only for blocks, and is rounded to whole ones.
MatrixFormat sparse_format(MatrixFormat values, Sparsity sparsity, int cols, double zeros = 0.5);

// The `count` indices with the highest scores, ascending. None is negative, and the earlier wins a tie.
std::vector<int> highest_scores(std::span<const float> scores, int count);

// Keeps the cells with the most Σ weight² · energy of its column, then stores them in `format`.
Matrix prune_matrix(const Matrix& source, MatrixFormat format, std::span<const float> energies);

// The `format.kept` columns of a row, ascending. Zeros count as kept where the pattern needs more.
std::vector<int> kept_columns(const Matrix& matrix, int row);

// The bits of an element among bf16 or INT4 ones.
inline uint32_t code_at(DType type, const std::byte* elements, int64_t index) {
  if (type == DType::int4) return std::to_integer<uint32_t>(elements[index / 2]) >> index % 2 * 4 & 15;
  uint16_t code = 0;
  std::memcpy(&code, elements + 2 * index, sizeof(code));
  return code;
}

inline void set_code(DType type, std::byte* elements, int64_t index, uint32_t code) {
  if (type == DType::int4) {
    const auto shift = static_cast<int>(index % 2 * 4);
    elements[index / 2] = (elements[index / 2] & ~(std::byte{15} << shift)) | std::byte(code << shift);
  } else {
    const auto half = static_cast<uint16_t>(code);
    std::memcpy(elements + 2 * index, &half, sizeof(half));
  }
}

}  // namespace hysparse
