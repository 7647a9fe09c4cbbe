// A sparse matrix without its zeros, in panels of 32 rows: one for each lane of a warp, or of a few vectors.
//
// A panel begins with its INT4 scales, in f32. Of 2:4 and 4:8 there follows, for each chunk of 32 columns,
// [word, slot]: the 16 kept weights' places in their windows, then their values. Of blocks there follows a
// strip for each four slots: its blocks' columns / 4 in 16 bits, then each block as [word, slot], where an
// INT4 word has only 16 bits.
#pragma once

#include "base/sparsity.h"

namespace hysparse {

constexpr int kSparseSlots = 32;
constexpr int kSparseStrips = kSparseSlots / kSparseBlockSide;
constexpr int kKeptInChunk = kSparseChunk / 2;

constexpr int window_of(Sparsity sparsity) { return sparsity == Sparsity::two_of_four ? 4 : 8; }
constexpr int place_bits(Sparsity sparsity) { return sparsity == Sparsity::two_of_four ? 2 : 4; }
constexpr int place_words(Sparsity sparsity) { return kKeptInChunk * place_bits(sparsity) / 32; }
constexpr int chunk_words(Sparsity sparsity, DType type) {
  return place_words(sparsity) + kKeptInChunk * bits_of(type) / 32;
}
constexpr int sparse_block_bytes(DType type) {
  return kSparseBlockSide * kSparseBlockSide * bits_of(type) / 8;
}

struct SparsePanels {
  MatrixShape shape;
  MatrixFormat format;
  bool gated = false;  // a panel has 16 rows of the gate, and then the same of the up projection

  constexpr int outputs() const { return gated ? shape.rows / 2 : shape.rows; }
  constexpr int count() const { return ceil_div(outputs(), kSparseSlots) * (gated ? 2 : 1); }
  constexpr int groups() const { return format.group != 0 ? shape.cols / format.group : 0; }
  constexpr int chunks() const { return shape.cols / kSparseChunk; }
  constexpr int blocks() const { return format.kept / kSparseBlockSide; }  // in a strip

  constexpr int scale_bytes() const { return groups() * kSparseSlots * 4; }
  constexpr int column_bytes() const { return round_up(2 * blocks(), 32); }
  constexpr int strip_bytes() const {
    return column_bytes() + round_up(blocks() * sparse_block_bytes(format.type), 32);
  }
  constexpr int64_t panel_bytes() const {
    return scale_bytes() + (format.sparsity == Sparsity::blocks
                                ? kSparseStrips * strip_bytes()
                                : chunks() * chunk_words(format.sparsity, format.type) * kSparseSlots * 4);
  }
  constexpr int scale_index(int slot, int group) const {
    const int together = format.sparsity == Sparsity::blocks ? kSparseBlockSide : kSparseSlots;
    return (slot / together * groups() + group) * together + slot % together;
  }

  // Fills the bytes of a panel, which must be zero at first.
  void pack(const Matrix& source, int panel, std::byte* target) const;
};

}  // namespace hysparse
