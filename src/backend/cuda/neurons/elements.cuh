// Reading a NeuronMatrix.
#pragma once

#include "backend/cuda/neurons/weight.h"
#include "backend/cuda/products/blocks.cuh"

namespace hysparse::cuda {

__device__ inline const std::byte* neuron_row(const NeuronMatrix& matrix, int neuron) {
  return matrix.data + int64_t{neuron} * matrix.row_bytes;
}

// Where a column lies in its word.
__device__ inline int shift_in_word(int bits, int col) {
  return col % 2 * 16 * (bits < 32) + col % (32 / bits) / 2 * bits;
}

__device__ inline int scale_index(const NeuronMatrix& matrix, int neuron, int col) {
  const int group = min(__umulhi(matrix.down ? neuron : col, matrix.group_reciprocal), matrix.groups - 1U);
  return matrix.down ? group * matrix.hidden + col : neuron * matrix.groups + group;
}

__device__ inline float neuron_element(const NeuronMatrix& matrix, int neuron, int col) {
  const int bits = bits_of(matrix.type);
  const uint32_t word = reinterpret_cast<const uint32_t*>(neuron_row(matrix, neuron))[col / (32 / bits)];
  const float value = value_of(matrix.type, word >> shift_in_word(bits, col) & ~0U >> (32 - bits));
  if (matrix.scales == nullptr) return value;
  return value * element_at(matrix.scales, matrix.scale_type, scale_index(matrix, neuron, col));
}

// Weights that are read once, so they must not drive the inputs out of L1. Zeros unless `wanted`.
template <int kWords>
__device__ __forceinline__ void stream_words(uint32_t (&words)[kWords], const void* source, bool wanted) {
#pragma unroll
  for (uint32_t& word : words) word = 0;
  if constexpr (kWords == 4) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; "
        "@p ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
        : "l"(source), "r"(uint32_t{wanted}));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; "
        "@p ld.global.nc.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2]; }"
        : "+r"(words[0]), "+r"(words[1])
        : "l"(source), "r"(uint32_t{wanted}));
  }
}

}  // namespace hysparse::cuda
