#include "base/sparse_panels.h"

namespace hysparse {
namespace {

void pack_windows(const Matrix& source, int row, int slot, uint32_t* words) {
  const Sparsity sparsity = source.format.sparsity;
  const DType type = source.format.type;
  const std::vector<int> columns = kept_columns(source, row);
  const std::byte* elements = source.row(row);
  for (int first = 0; first < std::ssize(columns); first += kKeptInChunk) {
    uint32_t* places =
        words + int64_t{first} / kKeptInChunk * chunk_words(sparsity, type) * kSparseSlots + slot;
    uint32_t* values = places + int64_t{place_words(sparsity)} * kSparseSlots;
    for (int at = 0; at < kKeptInChunk; ++at) {
      const auto col = static_cast<uint32_t>(columns[first + at]);
      const int64_t place_bit = int64_t{at} * place_bits(sparsity);
      const int64_t value_bit = int64_t{at} * bits_of(type);
      places[place_bit / 32 * kSparseSlots] |= (col & (window_of(sparsity) - 1)) << place_bit % 32;
      values[value_bit / 32 * kSparseSlots] |= code_at(type, elements, col) << value_bit % 32;
    }
  }
}

void pack_strip(const SparsePanels& layout, const Matrix& source, int first_row, std::byte* strip) {
  const DType type = source.format.type;
  const std::vector<int> columns = kept_columns(source, first_row);
  const int in_word = type == DType::int4 ? 4 : 2;
  const int64_t word_bytes = bytes_of(type, in_word);
  std::byte* next = strip + layout.column_bytes();
  for (int64_t block = 0; block < layout.blocks(); ++block) {
    const int first = columns[block * kSparseBlockSide];
    reinterpret_cast<uint16_t*>(strip)[block] = first / kSparseBlockSide;
    for (int col = first; col < first + kSparseBlockSide; col += in_word) {
      for (int row = first_row; row < first_row + kSparseBlockSide; ++row, next += word_bytes)
        std::memcpy(next, source.row(row) + bytes_of(type, col), word_bytes);
    }
  }
}

}  // namespace

void SparsePanels::pack(const Matrix& source, int panel, std::byte* target) const {
  const int width = gated ? kSparseSlots / 2 : kSparseSlots;
  std::byte* body = target + scale_bytes();
  for (int slot = 0; slot < kSparseSlots; ++slot) {
    const int output = panel * width + slot % width;
    if (output >= outputs()) continue;
    const int row = slot / width * outputs() + output;
    for (int group = 0; group < groups(); ++group)
      reinterpret_cast<float*>(target)[scale_index(slot, group)] =
          source.scales[int64_t{row} * groups() + group];
    if (format.sparsity != Sparsity::blocks) {
      pack_windows(source, row, slot, reinterpret_cast<uint32_t*>(body));
    } else if (slot % kSparseBlockSide == 0) {
      pack_strip(*this, source, row, body + int64_t{slot} / kSparseBlockSide * strip_bytes());
    }
  }
}

}  // namespace hysparse
