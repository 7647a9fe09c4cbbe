// Rearranges neurons' rows into panels.
#include <cstring>

#include "backend/cpu/neuron_weight.h"

namespace hysparse::cpu {
namespace {

template <typename Cell>
Cell cell_at(const std::byte* row, int64_t index) {
  Cell cell{};
  std::memcpy(&cell, row + index * sizeof(Cell), sizeof(Cell));
  return cell;
}

// From [output, cell] to [cell, output], four outputs at a time, which compilers do with shuffles.
template <typename Cell>
void transpose_cells(const std::byte* rows, int64_t stride, int64_t cells, std::byte* panel) {
  constexpr int kSide = 4;
  for (int64_t output = 0; output < kPanelWidth; output += kSide) {
    for (int64_t cell = 0; cell < cells; cell += kSide) {
      Cell square[kSide][kSide];
      for (int row = 0; row < kSide; ++row)
        std::memcpy(square[row], rows + (output + row) * stride + cell * sizeof(Cell), sizeof(square[row]));
      for (int at = 0; at < kSide; ++at) {
        const Cell column[kSide] = {square[0][at], square[1][at], square[2][at], square[3][at]};
        std::memcpy(panel + ((cell + at) * kPanelWidth + output) * sizeof(Cell), column, sizeof(column));
      }
    }
  }
}

// The four words of each INT4 block, from the order of a neuron's row to that of a panel.
void reweave_blocks(uint32_t* words, int blocks) {
  constexpr uint32_t kLow = 0x0f0f0f0f;
  for (; blocks > 0; --blocks, words += ptrdiff_t{4} * kPanelWidth) {
    uint32_t old[4][kPanelWidth];
    std::memcpy(old, words, sizeof(old));
    for (int64_t pair = 0; pair < 2; ++pair) {
      for (int output = 0; output < kPanelWidth; ++output) {
        const uint32_t first = old[2 * pair][output];
        const uint32_t second = old[2 * pair + 1][output];
        words[pair * kPanelWidth + output] = (first & kLow) | (second & kLow) << 4;
        words[(pair + 2) * kPanelWidth + output] = ((first >> 4 & kLow) | (second & ~kLow)) ^ 0x88888888;
      }
    }
  }
}

// A panel of a transposed matrix: each cell gets one output's weights of `Neurons` neurons.
template <typename Element, int Neurons>
void interleave_neurons(const std::byte* rows, int64_t stride, int depth, std::byte* panel) {
  for (int first = 0; first < depth; first += Neurons, rows += Neurons * stride) {
    Element cells[kPanelWidth * Neurons];
    for (int neuron = 0; neuron < Neurons; ++neuron)
      __builtin_prefetch(rows + (kInputGroup + neuron) * stride);
    for (int output = 0; output < kPanelWidth; ++output) {
      for (int neuron = 0; neuron < Neurons; ++neuron)
        cells[output * Neurons + neuron] = cell_at<Element>(rows + neuron * stride, output);
    }
    std::memcpy(panel + first * sizeof(Element) * kPanelWidth, cells, sizeof(cells));
  }
}

void interleave_nibbles(const std::byte* rows, int64_t stride, int depth, std::byte* panel) {
  constexpr int kHalf = kPanelWidth / 2;
  for (int first = 0; first < depth; first += 8, rows += 8 * stride, panel += ptrdiff_t{4} * kPanelWidth) {
    std::byte cells[4 * kPanelWidth];
    for (int output = 0; output < kHalf; ++output) {
      for (int byte = 0; byte < 4; ++byte) {
        const std::byte low = rows[byte * stride + output];
        const std::byte high = rows[(byte + 4) * stride + output];
        cells[output * 4 + byte] = (low & std::byte{15}) | high << 4;
        cells[(kHalf + output) * 4 + byte] = (low >> 4 | (high & std::byte{0xf0})) ^ std::byte{0x88};
      }
    }
    std::memcpy(panel, cells, sizeof(cells));
  }
}

void build_transposed_words(const NeuronRows& rows, int first_output, int depth, std::byte* words) {
  const std::byte* first = rows.data + bytes_of(rows.type, first_output);
  switch (rows.type) {
    case DType::f32: return interleave_neurons<uint32_t, 1>(first, rows.stride, depth, words);
    case DType::f16: return interleave_neurons<uint16_t, 1>(first, rows.stride, depth, words);
    case DType::bf16: return interleave_neurons<uint16_t, 2>(first, rows.stride, depth, words);
    case DType::fp8:
    case DType::int8: return interleave_neurons<uint8_t, 4>(first, rows.stride, depth, words);
    default: return interleave_nibbles(first, rows.stride, depth, words);
  }
}

void transpose_neurons(const NeuronRows& rows, int first_neuron, std::byte* words) {
  const int cell = cell_bytes(rows.type);
  (cell == 2 ? transpose_cells<uint16_t> : transpose_cells<uint32_t>)(rows.row(first_neuron), rows.stride,
                                                                      bytes_of(rows.type, rows.size) / cell,
                                                                      words);
  if (rows.type == DType::int4) reweave_blocks(reinterpret_cast<uint32_t*>(words), rows.size / kInputGroup);
}

template <int Bytes>
void copy_panel_scales(const std::byte* source, int64_t output_step, int64_t group_step, int64_t groups,
                       std::byte* target) {
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t output = 0; output < kPanelWidth; ++output, target += Bytes)
      std::memcpy(target, source + output * output_step + group * group_step, Bytes);
  }
}

}  // namespace

Panel NeuronWeight::panel(int /*matrix*/, int index, Scratch<std::byte>& scratch) const {
  std::byte* scales = scratch.reserve(panel_bytes());
  const int64_t bytes = bytes_of(scale_type_, 1);
  const int64_t groups = factor_bytes_ / bytes / kPanelWidth;
  const auto copy_scales = bytes == 2 ? copy_panel_scales<2> : copy_panel_scales<4>;
  if (rows_.transposed) {
    const int first = index * kPanelWidth;
    build_transposed_words(rows_, first, round_up(shape().cols, kInputGroup), scales + factor_bytes_);
    copy_scales(rows_.scales + first * bytes, bytes, rows_.size * bytes, groups, scales);
  } else {
    const int first = index % 2 * outputs() + index / 2 * kPanelWidth;
    transpose_neurons(rows_, first, scales + factor_bytes_);
    copy_scales(rows_.scales + first * rows_.stride, rows_.stride, bytes, groups, scales);
  }
  return panel_at(scales, index);
}

}  // namespace hysparse::cpu
