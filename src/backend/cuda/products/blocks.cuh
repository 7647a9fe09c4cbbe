// Reading weights. A packed block holds, for each lane of a warp, its left operands of four tensor-core steps
// of 16 columns: pieces of 16 bytes, which lie 512 bytes apart.
#pragma once

#include <cuda_fp16.h>

#include <bit>
#include <type_traits>

#include "backend/cuda/elements.cuh"
#include "backend/cuda/products/weight.h"
#include "base/codes.h"

namespace hysparse::cuda {

constexpr int kSteps = kBlockCols / 16;
constexpr int kPieceBytes = 32 * 16;

// A lane has two rows of a tile, and four consecutive rows of a strip, so that outputs need no transposing.
__device__ inline int first_row_of(int tile, int lane) {
  return tile / 2 * kStripRows + lane / 4 * 4 + tile % 2 * 2;
}

// The stored bits of an element of a plain matrix.
__device__ inline uint32_t plain_code(const WeightView& weight, int64_t row, int col) {
  const std::byte* data = weight.data + row * bytes_of(weight.type, weight.cols);
  switch (bits_of(weight.type)) {
    case 32: return reinterpret_cast<const uint32_t*>(data)[col];
    case 16: return reinterpret_cast<const uint16_t*>(data)[col];
    case 8: return reinterpret_cast<const uint8_t*>(data)[col];
    case 4: return reinterpret_cast<const uint8_t*>(data)[col / 2] >> col % 2 * 4 & 15;
    default: {
      const int bits = bits_of(weight.type);
      const uint32_t* block = reinterpret_cast<const uint32_t*>(data) + col / kCodeBlock * bits;
      return quad_of(block, bits, col % kCodeBlock / 4) >> col % 4 * 8 & 0xff;
    }
  }
}

__device__ inline float value_of(DType type, uint32_t code) {
  switch (type) {
    case DType::f32: return __uint_as_float(code);
    case DType::f16: return __half2float(__ushort_as_half(code));
    case DType::bf16: return __uint_as_float(code << 16);
    case DType::fp8: return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120F;
    case DType::int8: return static_cast<int8_t>(code);
    case DType::fp4: return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126F;
    case DType::nonlinear4: {
      constexpr auto kWords = std::bit_cast<std::array<uint64_t, 2>>(kNonlinear4);
      constexpr uint64_t kLow = kWords[0];
      constexpr uint64_t kHigh = kWords[1];
      return static_cast<int8_t>((code < 8 ? kLow : kHigh) >> code % 8 * 8);
    }
    default: return static_cast<int>(code) - centre_of(type);
  }
}

__device__ inline float plain_element(const WeightView& weight, int64_t row, int col) {
  const float value = value_of(weight.type, plain_code(weight, row, col));
  if (weight.scales == nullptr) return value;
  const int64_t group = row * weight.groups + col / weight.group;
  float scale = weight.scales[group];
  float offset = weight.plain_offsets != nullptr ? weight.plain_offsets[group] : 0;
  if (weight.subgroup != 0) {
    const int64_t subgroup = (row * weight.cols + col) / weight.subgroup;
    scale *= value_of(weight.type == DType::fp4 ? DType::fp8 : DType::int8,
                      static_cast<uint8_t>(weight.subscales[subgroup]));
    if (weight.suboffsets != nullptr) offset *= weight.suboffsets[subgroup];
  }
  return weight.offsets == Offsets::added ? (value + weight.lift) * scale + offset : (value - offset) * scale;
}

__device__ inline uint32_t group_at(const WeightView& weight, int col) {
  return min(__umulhi(col, weight.group_reciprocal), weight.groups - 1U);
}

// Tiles are counted through all the matrices.
__device__ inline const uint32_t* group_scales_at(const WeightView& weight, int tile, int col) {
  return reinterpret_cast<const uint32_t*>(weight.group_scales) +
         (int64_t{tile} * weight.groups + group_at(weight, col)) * 8;
}

__device__ inline float2 row_scales_at(const WeightView& weight, int tile, int lane) {
  if (weight.scales == nullptr) return {1, 1};
  return __ldg(reinterpret_cast<const float2*>(weight.scales + first_row_of(tile, lane)));
}

// Arithmetic on pairs of bf16, which Ampere has only as a multiply-add.
__device__ inline uint32_t multiply_add_pairs(uint32_t left, uint32_t right, uint32_t addend) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(left), "r"(right), "r"(addend));
  return result;
}

__device__ inline uint32_t multiply_pairs(uint32_t left, uint32_t right) {
  return multiply_add_pairs(left, right, 0x80008000);
}

// (bits & mask) | base, in one instruction.
__device__ inline uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t base) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(base));
  return result;
}

constexpr uint32_t kBf16Of128 = 0x43004300;  // its last seven bits count ones
constexpr uint32_t kBf16OfOne = 0x3f803f80;

// A word's two halves hold a column each. This is the exact value of its `index`th pair.
template <DType kType>
__device__ __forceinline__ uint32_t decode_pair(uint32_t word, int index) {
  if constexpr (kType == DType::int4) {
    constexpr uint32_t kMinus136 = 0xc308c308;
    return multiply_add_pairs(mask_into(word >> 4 * index, 0x000f000f, kBf16Of128), kBf16OfOne, kMinus136);
  } else if constexpr (kType == DType::int8) {
    // 128 plus the low bits, less 128, or less 256 if the sign is set.
    constexpr uint32_t kMinusOne = 0xbf80bf80;
    const uint32_t bits = word >> 8 * index;
    return multiply_add_pairs(mask_into(bits, 0x00800080, kBf16Of128), kMinusOne,
                              mask_into(bits, 0x007f007f, kBf16Of128));
  } else if constexpr (kType == DType::fp8) {
    // With its bits in the right places, an E4M3 number is 2^120 too small, even if it is subnormal.
    constexpr uint32_t k2To120 = 0x7b807b80;
    const uint32_t sign = (index == 0 ? word << 8 : word) & 0x80008000;
    return multiply_pairs(mask_into(index == 0 ? word << 4 : word >> 4, 0x07f007f0, sign), k2To120);
  } else {
    return word;
  }
}

// `block` may be in shared or global memory.
__device__ inline void load_lane_piece(const std::byte* block, int piece, uint32_t* words) {
  const uint4 bits = reinterpret_cast<const uint4*>(block + piece * kPieceBytes)[lane_id()];
  words[4 * piece] = bits.x;
  words[4 * piece + 1] = bits.y;
  words[4 * piece + 2] = bits.z;
  words[4 * piece + 3] = bits.w;
}

// One lane's share of a block. AffineFragment has the same interface.
template <DType kType_>
struct Fragment {
  static constexpr DType kType = kType_;
  static constexpr bool kAffine = false;
  static constexpr int kPieces = block_bytes(kType) / kPieceBytes;
  static constexpr int kPairsInWord = 16 / bits_of(kType);
  static constexpr int kMostBytes = block_bytes(kType);
  static constexpr int kStagedBytes = 64;  // of scales

  uint32_t words[4 * kPieces];
  uint32_t scales[2];  // of each 32 columns

  // Whether there are scales to load, which is known at compile time for two of the types.
  __device__ static bool grouped(const WeightView& weight) {
    return kType == DType::int4 || (kType != DType::bf16 && weight.group_scales != nullptr);
  }
  __device__ static int stride(const WeightView& /*weight*/) { return kMostBytes; }

  __device__ void load_piece(const std::byte* block, int piece) { load_lane_piece(block, piece, words); }

  __device__ void load(const std::byte* block) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) load_piece(block, piece);
  }

  __device__ void load_scales(const WeightView& weight, const std::byte* /*block*/, int tile, int index) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      scales[half] = group_scales_at(weight, tile, index * kBlockCols + 32 * half)[lane_id() / 4];
  }

  // From what a ScaleCopier left in shared memory.
  __device__ void load_scales(const WeightView& /*weight*/, const std::byte* /*block*/,
                              const std::byte* staged) {
    scales[0] = reinterpret_cast<const uint32_t*>(staged)[lane_id() / 4];
    scales[1] = reinterpret_cast<const uint32_t*>(staged)[8 + lane_id() / 4];
  }

  // Of INT4: the codes' values plus 136.
  __device__ __forceinline__ void decode_codes(const WeightView& /*weight*/, int step,
                                               uint32_t (&left)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) left[i] = mask_into(words[step] >> 4 * i, 0x000f000f, kBf16Of128);
  }

  __device__ __forceinline__ void decode(const WeightView& /*weight*/, int step, bool grouped,
                                         uint32_t (&left)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = 4 * step + i;
      left[i] = decode_pair<kType>(words[pair / kPairsInWord], pair % kPairsInWord);
      if (kType != DType::bf16 && grouped)
        left[i] = multiply_pairs(left[i], __byte_perm(scales[step / 2], 0, i % 2 == 0 ? 0x1010 : 0x3232));
    }
  }
};

template <DType kType>
using TypeTag = std::integral_constant<DType, kType>;

// Calls `use` with the tag of a simple format's type.
template <typename Use>
void with_packed_type(DType type, Use use) {
  switch (type) {
    case DType::int4: return use(TypeTag<DType::int4>());
    case DType::int8: return use(TypeTag<DType::int8>());
    case DType::fp8: return use(TypeTag<DType::fp8>());
    default: return use(TypeTag<DType::bf16>());
  }
}

}  // namespace hysparse::cuda
