// A warp's part of a thin product: some blocks of one tile, times a few rows. The warp streams them through
// a ring of its own in shared memory, so it never waits for another.
#pragma once

#include "backend/cuda/mma.cuh"
#include "backend/cuda/products/copies.cuh"

namespace hysparse::cuda {

struct Strand {
  int tile = 0;  // counted through all the matrices
  int first_block = 0;
  int end_block = 0;
  const void* input = nullptr;
  int rows = 0;
};

// A stage holds one turn's weights, then their scales, then the rows, padded to fall in different banks.
constexpr int staged_row_bytes(DType type) { return blocks_in_turn(type) * 2 * kBlockCols + 16; }
constexpr int stage_bytes(DType type, int rows) {
  return blocks_in_turn(type) * (block_bytes(type) + kScaleBytes) + rows * staged_row_bytes(type);
}
constexpr int ring_stages(DType type) { return type == DType::bf16 ? 3 : 4; }
constexpr int ring_bytes(DType type, int rows) { return ring_stages(type) * stage_bytes(type, rows); }

// Calls await_inputs once the first weights are on their way. `kOctets` bounds the rows, in eights.
template <DType kType, int kOctets>
__device__ __forceinline__ void stream_strand(const WeightView& weight, const Strand& strand, std::byte* ring,
                                              float (&sums)[kOctets][4]) {
  constexpr int kStages = ring_stages(kType);
  constexpr int kTurn = blocks_in_turn(kType);
  constexpr int kScales = kTurn * block_bytes(kType);
  constexpr int kInputs = kScales + kTurn * kScaleBytes;
  constexpr int kRowBytes = staged_row_bytes(kType);
  constexpr int kRowLanes = 8 * kTurn;
  const int lane = lane_id();
  const uint32_t stride = kept(stage_bytes(kType, strand.rows));
  const bool grouped = has_group_scales<kType>(weight);
  const uint32_t base = shared_address(ring);

  const uint32_t weight_target = kept(base + 16 * lane);
  const std::byte* weights =
      kept(weight.data + int64_t{strand.tile} * weight.blocks * block_bytes(kType) + 16 * lane);
  const ScaleCopier scales(weight, strand.tile, lane);
  const auto fetch_weights = [&](uint32_t block, int offset) {
#pragma unroll
    for (int piece = 0; piece < kScales; piece += kPieceBytes)
      copy_chunk(weight_target + offset + piece, weights + uint64_t{block} * block_bytes(kType) + piece);
    if (grouped && lane < 4 * kTurn) scales.copy(weight_target + offset + kScales, weight, block);
  };
  const uint32_t input_target = kept(base + kInputs + lane / kRowLanes * kRowBytes + lane % kRowLanes * 16);
  const std::byte* inputs =
      kept(static_cast<const __nv_bfloat16*>(strand.input) + lane / kRowLanes * weight.cols);
  const auto fetch_inputs = [&](int block, int offset) {
    const uint32_t col = block * kBlockCols + lane % kRowLanes * 8;
    const std::byte* source = inputs + uint64_t{min(col, weight.cols - 8U)} * 2;
    constexpr int kRowsAtOnce = 32 / kRowLanes;
#pragma unroll 1
    for (int row = lane / kRowLanes; row < strand.rows; row += kRowsAtOnce) {
      copy_common_chunk(input_target + offset, source, col < weight.cols);
      offset += kRowsAtOnce * kRowBytes;
      source += kRowsAtOnce * 2 * weight.cols;
    }
  };

  const int early = min(kStages, (strand.end_block - strand.first_block) / kTurn);
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage)
    fetch_weights(strand.first_block + stage * kTurn, stage * stride);
  await_inputs();
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) {
    if (stage < early) fetch_inputs(strand.first_block + stage * kTurn, stage * stride);
    commit_copies();
  }

  uint32_t rows[kOctets];
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet)
    rows[octet] =
        kept(base + kInputs + min(8 * octet + lane % 8, strand.rows - 1) * kRowBytes + lane / 8 * 16);
#pragma unroll 1
  for (int block = strand.first_block, offset = 0; block < strand.end_block; block += kTurn) {
    await_copies<kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int part = 0; part < kTurn; ++part) {
      Fragment<kType> fragment;
      fragment.load(ring + offset + part * block_bytes(kType));
      if (grouped) fragment.load_scales(ring + offset + kScales + part * kScaleBytes);
      uint32_t right[kOctets][2][4];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i)
        attention::load_matrices(right[i / 2][i % 2], rows[i / 2] + offset + (2 * part + i % 2) * kBlockCols);
      if (part == kTurn - 1) {
        __syncwarp();
        if (block + kStages * kTurn < strand.end_block) {
          fetch_weights(block + kStages * kTurn, offset);
          fetch_inputs(block + kStages * kTurn, offset);
        }
        commit_copies();
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t left[4];
        fragment.decode(step, grouped, left);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet)
          attention::multiply_add(sums[octet], left, right[octet][step / 2] + step % 2 * 2);
      }
    }
    offset = offset == (kStages - 1) * stride ? 0 : offset + stride;
  }
}

// Leaves `factor` times the strand's sums in its ring, as [row, 8] pairs.
template <int kOctets>
__device__ __forceinline__ void run_strand(const WeightView& weight, const Strand& strand, std::byte* ring,
                                           float factor = 1) {
  const float2 scales = row_scales_at(weight, strand.tile, lane_id());
  float sums[kOctets][4] = {};
  with_packed_type(weight.type, [&](auto tag) { stream_strand<tag()>(weight, strand, ring, sums); });
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i) {
    const int row = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
    reinterpret_cast<float2*>(ring)[row * 8 + lane_id() / 4] = {sums[i / 2][i % 2] * scales.x * factor,
                                                                sums[i / 2][i % 2 + 2] * scales.y * factor};
  }
}

// The total of one pair over the rings of all the block's warps.
__device__ inline float2 sum_strands(const std::byte* rings, int ring_bytes, int index) {
  float2 total{0, 0};
#pragma unroll 4
  for (int warp = 0; warp < warp_count(); ++warp) {
    const float2 part = reinterpret_cast<const float2*>(rings + warp * ring_bytes)[index];
    total = {total.x + part.x, total.y + part.y};
  }
  return total;
}

}  // namespace hysparse::cuda
