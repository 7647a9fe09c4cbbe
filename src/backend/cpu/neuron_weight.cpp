#include "backend/cpu/neuron_weight.h"

#include <algorithm>
#include <cstring>

namespace hysparse::cpu {
namespace {

template <int Bits>
void copy_element(const std::byte* source, int64_t from, std::byte* target, int64_t to) {
  if constexpr (Bits == 4) {
    constexpr int kHalf = kInputGroup / 2;
    const std::byte nibble = source[from / 2] >> (from % 2 * 4) & std::byte{15};
    target[to / kInputGroup * kHalf + to % kHalf] |=
        to % kInputGroup < kHalf ? nibble : (nibble ^ std::byte{8}) << 4;
  } else {
    std::memcpy(target + to * (Bits / 8), source + from * (Bits / 8), Bits / 8);
  }
}

template <int Bits>
void copy_neurons(const Matrix& source, int first, int end, const NeuronRows& rows, std::byte* data) {
  const int64_t source_stride = source.row_bytes();
  const std::byte* elements = source.data.get();
  if (rows.transposed) {
    for (int64_t output = 0; output < source.shape.rows; ++output) {
      for (int64_t neuron = first; neuron < end; ++neuron)
        copy_element<Bits>(elements + output * source_stride, neuron, data + neuron * rows.stride, output);
    }
    return;
  }
  for (int64_t neuron = first; neuron < end; ++neuron) {
    for (int input = 0; input < source.shape.cols; ++input)
      copy_element<Bits>(elements + neuron * source_stride, input, data + neuron * rows.stride, input);
  }
}

}  // namespace

NeuronWeight::NeuronWeight(const Matrix& source, WeightUse use, WeightArena& arena, Pool& pool)
    : PanelWeight(source, is_gate_up(use), narrowest_type(source.scales, {DType::bf16})) {
  const bool transposed = !is_gate_up(use);
  const int neurons = transposed ? shape().cols : shape().rows;
  const int size = round_up(transposed ? shape().rows : shape().cols, kInputGroup);
  const int64_t groups = source.groups();
  const int64_t weight_bytes = bytes_of(format().type, size);
  const int64_t stride = weight_bytes + (transposed ? 0 : bytes_of(scale_type_, groups));
  // A panel may reach past the last neuron.
  const int64_t row_bytes = (neurons + kInputGroup) * stride;
  data_ = arena.allocate(row_bytes + (transposed ? bytes_of(scale_type_, groups * size) : 0));
  std::byte* scales = data_.get() + (transposed ? row_bytes : weight_bytes);
  rows_ = {data_.get(), scales, stride, format().type, scale_type_, size, format().group, transposed};

  const int bits = bits_of(format().type);
  const auto copy = bits == 32   ? copy_neurons<32>
                    : bits == 16 ? copy_neurons<16>
                    : bits == 8  ? copy_neurons<8>
                                 : copy_neurons<4>;
  pool.run(ceil_div(neurons, kNeuronTile), [&](int tile, int) {
    copy(source, tile * kNeuronTile, std::min(neurons, (tile + 1) * kNeuronTile), rows_, data_.get());
  });
  for (int64_t row = 0; row < shape().rows; ++row) {
    for (int64_t group = 0; group < groups; ++group) {
      encode(scale_type_, &source.scales[row * groups + group], 1,
             transposed ? scales + bytes_of(scale_type_, group * size + row)
                        : scales + row * stride + bytes_of(scale_type_, group));
    }
  }
}

}  // namespace hysparse::cpu
