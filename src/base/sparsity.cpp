#include "base/sparsity.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace hysparse {
namespace {

constexpr int kOctet = 8;

// A bit for each of the eight columns from `first` on.
uint32_t nonzero_bits(DType type, const std::byte* row, int first) {
  uint32_t bits = 0;
  for (int at = 0; at < kOctet; ++at) {
    const uint32_t code = code_at(type, row + bytes_of(type, first), at);
    bits |= static_cast<uint32_t>(type == DType::int4 ? code != 8 : (code & 0x7fff) != 0) << at;
  }
  return bits;
}

std::vector<int> kept_in_windows(const Matrix& matrix, int row, const SparseCells& cells) {
  std::vector<int> columns(matrix.format.kept);
  auto next = columns.begin();
  for (int first = 0; first < cells.count; first += kOctet) {
    const uint32_t octet = nonzero_bits(matrix.format.type, matrix.row(row), first);
    for (int start = 0; start < kOctet; start += cells.window) {
      uint32_t bits = octet >> start & ((1U << cells.window) - 1);
      for (int count = std::popcount(bits); count < cells.kept; ++count) bits |= bits + 1;
      for (int count = 0; count < cells.kept; ++count, bits &= bits - 1)
        *next++ = first + start + std::countr_zero(bits);
    }
  }
  return columns;
}

std::vector<int> kept_in_blocks(const Matrix& matrix, int row, const SparseCells& cells) {
  // Four elements are one word of bf16 or a quarter of one in INT4, and all their zeros look alike.
  const bool nibbles = matrix.format.type == DType::int4;
  std::vector<uint8_t> used(cells.count);
  for (int line = 0; line < cells.side; ++line) {
    const std::byte* elements = matrix.row(row - row % cells.side + line);
    for (int64_t cell = 0; cell < cells.count; ++cell) {
      uint64_t word = 0;
      if (nibbles) {
        word = code_at(DType::bf16, elements, cell) ^ 0x8888;
      } else {
        std::memcpy(&word, elements + cell * sizeof(word), sizeof(word));
        word &= 0x7fff7fff7fff7fff;
      }
      used[cell] |= static_cast<uint8_t>(word != 0);
    }
  }
  auto spare = cells.kept - std::ranges::count(used, 1);
  std::vector<int> columns;
  columns.reserve(matrix.format.kept);
  for (int cell = 0; cell < cells.count; ++cell) {
    if (used[cell] == 0 && spare-- <= 0) continue;
    for (int at = 0; at < cells.side; ++at) columns.push_back(cell * cells.side + at);
  }
  return columns;
}

// The same choice as highest_scores makes, without a search where a window is a few cells.
void mark_kept(std::span<const float> scores, const SparseCells& cells, std::span<uint8_t> kept) {
  if (cells.window > kOctet) {
    std::ranges::fill(kept, 0);
    for (const int cell : highest_scores(scores, cells.kept)) kept[cell] = 1;
    return;
  }
  for (int first = 0; first < cells.count; first += cells.window) {
    for (int cell = first; cell < first + cells.window; ++cell) {
      int rank = 0;
      for (int other = first; other < cell; ++other) rank += static_cast<int>(scores[other] >= scores[cell]);
      for (int other = cell + 1; other < first + cells.window; ++other)
        rank += static_cast<int>(scores[other] > scores[cell]);
      kept[cell] = static_cast<uint8_t>(rank < cells.kept);
    }
  }
}

}  // namespace

SparseCells cells_of(MatrixFormat format, int cols) {
  if (format.sparsity == Sparsity::two_of_four) return {1, cols, 4, 2};
  if (format.sparsity == Sparsity::four_of_eight) return {1, cols, 8, 4};
  const int count = cols / kSparseBlockSide;
  return {kSparseBlockSide, count, count, format.kept / kSparseBlockSide};
}

int64_t mask_bytes(MatrixShape shape, MatrixFormat format) {
  const SparseCells cells = cells_of(format, shape.cols);
  return format.sparse() ? shape.total_rows() / cells.side * cells.count / 8 : 0;
}

bool can_be_sparse(MatrixShape shape) {
  // Kernels number the blocks of a row in 16 bits.
  return shape.count == 1 && shape.rows % kSparseBlockSide == 0 && shape.cols % kSparseChunk == 0 &&
         shape.cols / kSparseBlockSide <= UINT16_MAX;
}

MatrixFormat sparse_format(MatrixFormat values, Sparsity sparsity, int cols, double zeros) {
  const auto blocks = static_cast<int>(std::lround((1 - zeros) * cols / kSparseBlockSide));
  const int kept = sparsity == Sparsity::blocks ? std::max(blocks, 1) * kSparseBlockSide : cols / 2;
  return {values.type, values.group, sparsity, kept};
}

std::vector<int> highest_scores(std::span<const float> scores, int count) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  // By their bits, which order even NaN.
  const auto rank = [&](int index) {
    return uint64_t{~std::bit_cast<uint32_t>(scores[index])} << 32 | index;
  };
  std::ranges::nth_element(order, order.begin() + count, {}, rank);
  order.resize(count);
  std::ranges::sort(order);
  return order;
}

Matrix prune_matrix(const Matrix& source, MatrixFormat format, std::span<const float> energies) {
  const int cols = source.shape.cols;
  const SparseCells cells = cells_of(format, cols);
  const int shift = std::countr_zero(static_cast<unsigned>(cells.side));
  std::vector<float> values(source.shape.elements());
  std::vector<float> scores(cells.count);
  std::vector<uint8_t> kept(cells.count);
  for (int64_t first = 0; first < source.shape.rows; first += cells.side) {
    std::ranges::fill(scores, 0.0F);
    for (int64_t row = first; row < first + cells.side; ++row) {
      float* weights = &values[row * cols];
      source.decode_row(row, weights);
      for (int col = 0; col < cols; ++col)
        scores[col >> shift] += weights[col] * weights[col] * energies[col];
    }
    mark_kept(scores, cells, kept);
    for (int64_t row = first; row < first + cells.side; ++row) {
      float* weights = &values[row * cols];
      for (int col = 0; col < cols; ++col) weights[col] = kept[col >> shift] != 0 ? weights[col] : 0;
    }
  }
  return encode_matrix(values, source.shape, format);
}

std::vector<int> kept_columns(const Matrix& matrix, int row) {
  const SparseCells cells = cells_of(matrix.format, matrix.shape.cols);
  return cells.side == 1 ? kept_in_windows(matrix, row, cells) : kept_in_blocks(matrix, row, cells);
}

}  // namespace hysparse
