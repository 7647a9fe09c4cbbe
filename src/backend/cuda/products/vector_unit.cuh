// A warp's unit of work in a matrix-vector product: a few blocks of one tile, straight from L2 into registers.
//
// The eight columns of the right operand are two rows of the input at each of a block's four steps, and are zero
// at the other steps. So each lane gets the sums of the step whose factors it has, and applies those in f32: less
// work than scaling the weights, and it rounds nothing.
#pragma once

#include "backend/cuda/mma.cuh"
#include "backend/cuda/products/affine.cuh"

namespace hysparse::cuda {

constexpr int kStagedBlockBytes = 2 * kBlockCols;
constexpr int kMostUnitBlocks = 4;

// The loop has far fewer instructions where the compiler knows how the factors lie. It does for Q4_K, Q5_K and
// Q6_K, for plain INT4 in groups of 128, and for eight bits with a scale for each row.
constexpr bool has_usual_layout(DType type, bool affine) {
  return affine ? centre_of(type) != 0 : type != DType::bf16;
}

constexpr MatrixFormat usual_layout(DType type, bool affine) {
  if (!affine) return {type, type == DType::int4 ? 128 : 0};
  const bool added = type != DType::int6;
  return {.type = type, .group = 256, .subgroup = added ? 32 : 16, .offsets = added ? Offsets::added : Offsets::none};
}

constexpr int blocks_in_unit(DType type, bool usual) { return (usual ? 2 : 1) * blocks_in_turn(type); }

constexpr bool is_usual(const WeightView& weight) {
  const MatrixFormat usual = usual_layout(weight.type, weight.affine);
  return has_usual_layout(weight.type, weight.affine) && weight.blocks % blocks_in_unit(weight.type, true) == 0 &&
         (usual.group == 0 ? weight.group_scales == nullptr : weight.group == usual.group) &&
         weight.subgroup == usual.subgroup && weight.offsets == usual.offsets;
}

template <typename Reader>
__device__ __forceinline__ void add_by_steps(const WeightView& weight, const Reader& fragment,
                                             const uint32_t (&right)[2][4], float (&sums)[4]) {
  constexpr bool kPlainInt4 = !Reader::kAffine && Reader::kType == DType::int4;
  constexpr bool kOffsets = Reader::kAffine && !has_table(Reader::kType);
  constexpr uint32_t kConstant = kPlainInt4 ? kBf16OfMinus136 : kBf16OfOne;
  constexpr uint32_t kConstants[4] = {kConstant, kConstant, kConstant, kConstant};
  float products[4] = {};
  float inputs[4] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    uint32_t left[4];
    fragment.decode_codes(weight, step, left);
    const uint32_t* own = right[step / 2] + step % 2 * 2;
    attention::multiply_add(products, left, own);
    if (kPlainInt4 || kOffsets) attention::multiply_add(kPlainInt4 ? products : inputs, kConstants, own);
  }
  Affine factors{};
  if constexpr (Reader::kAffine) {
    factors = fragment.stored.widen(weight, Reader::kTabled, Reader::kBias);
  } else {
    factors.scale = unpack_pair(fragment.scales[0]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i] = fmaf(products[i], i < 2 ? factors.scale.x : factors.scale.y, sums[i]);
    if (kOffsets) sums[i] = fmaf(inputs[i], i < 2 ? factors.offset.x : factors.offset.y, sums[i]);
  }
}

// Where a lane's `ldmatrix` finds the two halves of a block: in a staged row, or among zeros in other banks.
struct StagedInput {
  uint32_t halves[2];

  __device__ static bool is_own(int half) { return lane_id() % 8 / 2 == 2 * half + lane_id() / 16; }

  __device__ StagedInput(uint32_t first_row, uint32_t second_row, uint32_t zeros) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int offset = half * kBlockCols + lane_id() / 8 * 16;
      halves[half] = is_own(half) ? (lane_id() % 2 == 0 ? first_row : second_row) + offset : zeros + (offset + 32) % 128;
    }
  }

  __device__ void advance(int blocks) {
#pragma unroll
    for (int half = 0; half < 2; ++half) halves[half] += is_own(half) ? blocks * kStagedBlockBytes : 0;
  }
};

// `data` has the unit's blocks, the first of which is number `first_block` of a tile with these `records`.
template <typename Reader, bool kUsual>
__device__ __forceinline__ void add_unit(const WeightView& weight, const std::byte* data, const std::byte* records,
                                         uint32_t first_block, const StagedInput& input, float (&sums)[4]) {
  constexpr int kBlocks = blocks_in_unit(Reader::kType, kUsual);
  constexpr uint32_t kGroup = usual_layout(Reader::kType, Reader::kAffine).group;
  Reader fragments[kBlocks];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const std::byte* block = data + i * Reader::stride(weight);
    fragments[i].template load<true>(block);
    const std::byte* record = records;
    if constexpr (!kUsual) {
      record += group_at(weight, (first_block + i) * kBlockCols + lane_id() % 4 / 2 * 32) * weight.record_bytes;
    } else if constexpr (kGroup != 0) {
      record += first_block / (kGroup / kBlockCols) * weight.record_bytes;
      record += i * kBlockCols / kGroup * weight.record_bytes;
    }
    if constexpr (Reader::kAffine) {
      fragments[i].load_from(weight, block, record);
    } else {
      const bool grouped = kUsual ? kGroup != 0 : Reader::grouped(weight);
      fragments[i].scales[0] = grouped ? __ldg(reinterpret_cast<const uint32_t*>(record) + lane_id() / 4) : kBf16OfOne;
    }
  }
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    uint32_t right[2][4];
    attention::load_matrices(right[0], input.halves[0] + i * kStagedBlockBytes);
    attention::load_matrices(right[1], input.halves[1] + i * kStagedBlockBytes);
    add_by_steps(weight, fragments[i], right, sums);
  }
}

// Adds up the steps. Lane 4 g + t gets the sum for the tile's row 2 g + t / 2 and the input's row t % 2.
__device__ inline float sum_of_steps(const float (&sums)[4], float2 row_scales) {
  const auto fold = [&](float low, float high, int step) {
    const bool upper = (lane_id() & step) != 0;
    return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, step);
  };
  return fold(fold(sums[0], sums[1], 1) * row_scales.x, fold(sums[2], sums[3], 1) * row_scales.y, 2);
}

}  // namespace hysparse::cuda
