// What one lane reads of sparse weights in panels.
#pragma once

#include "backend/cuda/products/blocks.cuh"
#include "backend/cuda/sparse/sparse_weight.h"

namespace hysparse::cuda {

// The `index`th element of a word, before any scale.
template <DType kType>
__device__ __forceinline__ float element_of(uint32_t word, int index) {
  constexpr uint32_t k2To23 = 0x4b000000;  // its last bits count ones
  if constexpr (kType == DType::int4)
    return __uint_as_float(mask_into(word >> 4 * index, 15, k2To23)) - (0x1p23F + 8);
  return index == 0 ? unpack_pair(word).x : unpack_pair(word).y;
}

// The kept weights of the lane's slot among 32 columns of 2:4 or 4:8.
template <Sparsity kSparsity, DType kType>
struct KeptChunk {
  static constexpr int kWords = chunk_words(kSparsity, kType);

  uint32_t words[kWords];
  float scale = 1;

  __device__ __forceinline__ void load(const SparsePanels& layout, const std::byte* panel, int chunk) {
    const uint32_t* source =
        reinterpret_cast<const uint32_t*>(panel + layout.scale_bytes()) + chunk * kWords * kSparseSlots;
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = __ldg(source + i * kSparseSlots + lane_id());
    if constexpr (kType == DType::int4) {
      const int group = chunk * kSparseChunk / layout.format.group;
      scale = __ldg(reinterpret_cast<const float*>(panel) + group * kSparseSlots + lane_id());
    }
  }

  __device__ __forceinline__ int column(int index) const {
    constexpr int kWindow = window_of(kSparsity);
    const int bit = index * place_bits(kSparsity);
    return mask_into(words[bit / 32] >> bit % 32, kWindow - 1, 2 * index / kWindow * kWindow);
  }

  __device__ __forceinline__ float value(int index) const {
    constexpr int kInWord = 32 / bits_of(kType);
    return element_of<kType>(words[place_words(kSparsity) + index / kInWord], index % kInWord);
  }
};

// A block of four rows by four columns.
template <DType kType>
struct KeptBlock {
  Pairs<2 * sparse_block_bytes(kType) / 4> words;
  int first_column;

  __device__ static const std::byte* strip_at(const SparsePanels& layout, const std::byte* panel, int strip) {
    return panel + layout.scale_bytes() + strip * layout.strip_bytes();
  }
  __device__ static int column_of(const std::byte* strip, int block) {
    return __ldg(reinterpret_cast<const uint16_t*>(strip) + block) * kSparseBlockSide;
  }

  __device__ __forceinline__ void load(const SparsePanels& layout, const std::byte* strip, int block) {
    first_column = column_of(strip, block);
    words = reinterpret_cast<const decltype(words)*>(strip + layout.column_bytes())[block];
  }

  __device__ __forceinline__ Floats<4> scales(const SparsePanels& layout, const std::byte* panel,
                                              int strip) const {
    if constexpr (kType != DType::int4) return {1, 1, 1, 1};
    const int group = first_column / layout.format.group;
    return cuda::load<4>(reinterpret_cast<const float*>(panel), 4 * (strip * layout.groups() + group));
  }

  __device__ __forceinline__ float value(int row, int col) const {
    if constexpr (kType == DType::int4) return element_of<kType>(words.at[row / 2], row % 2 * 4 + col);
    return element_of<kType>(words.at[col / 2 * 4 + row], col % 2);
  }
};

// Calls `use` with the tags of a sparse matrix's pattern and type.
template <typename Use>
void with_sparse_format(MatrixFormat format, Use use) {
  const auto with_type = [&](auto pattern) {
    if (format.type == DType::int4) return use(pattern, TypeTag<DType::int4>());
    use(pattern, TypeTag<DType::bf16>());
  };
  switch (format.sparsity) {
    case Sparsity::two_of_four: return with_type(std::integral_constant<Sparsity, Sparsity::two_of_four>());
    case Sparsity::four_of_eight:
      return with_type(std::integral_constant<Sparsity, Sparsity::four_of_eight>());
    default: return with_type(std::integral_constant<Sparsity, Sparsity::blocks>());
  }
}

}  // namespace hysparse::cuda
