// A warp's part of a thin product: some blocks of one tile, times a few rows. The warp streams them through
// a ring of its own in shared memory, so it never waits for another.
#pragma once

#include "backend/cuda/attention/mma.cuh"
#include "backend/cuda/products/copies.cuh"

namespace hysparse::cuda {

struct Strand {
  int tile = 0;  // counted through all the matrices
  int first_block = 0;
  int end_block = 0;
  const void* input = nullptr;
  int rows = 0;
};

constexpr int kStagedRowBytes = 2 * kBlockCols + 16;  // padded, so that rows fall in different banks

constexpr int ring_stages(DType type) { return type == DType::int4 ? 8 : type == DType::bf16 ? 3 : 4; }
constexpr int stage_bytes(DType type, int rows) {
  return block_bytes(type) + kScaleBytes + rows * kStagedRowBytes;
}
constexpr int ring_bytes(DType type, int rows) { return ring_stages(type) * stage_bytes(type, rows); }

// Calls await_inputs once the first weights are on their way. `kOctets` bounds the rows, in eights.
template <DType kType, int kOctets>
__device__ __forceinline__ void stream_strand(const WeightView& weight, const Strand& strand, std::byte* ring,
                                              float (&sums)[kOctets][4]) {
  constexpr int kStages = ring_stages(kType);
  constexpr int kBlockBytes = block_bytes(kType);
  const int lane = lane_id();
  const int stride = stage_bytes(kType, strand.rows);
  const bool grouped = kType != DType::bf16 && weight.group_scales != nullptr;
  const uint32_t base = shared_address(ring);
  const std::byte* source = weight.data + int64_t{strand.tile} * weight.blocks * kBlockBytes + 16 * lane;
  const uint32_t inputs = base + kBlockBytes + kScaleBytes;

  const auto fetch_weights = [&](int block, int offset) {
#pragma unroll
    for (int piece = 0; piece < kBlockBytes; piece += kPieceBytes)
      copy_chunk(base + offset + piece + 16 * lane, source + block * kBlockBytes + piece);
    if (grouped && lane < 4) copy_scales(base + offset + kBlockBytes, weight, strand.tile, block, lane);
  };
  const auto fetch_inputs = [&](int block, int offset) {
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int row = 4 * i + lane / 8;
      if (row < strand.rows) {
        copy_columns(inputs + offset + row * kStagedRowBytes + lane % 8 * 16, strand.input, row,
                     block * kBlockCols + lane % 8 * 8, weight.cols);
      }
    }
  };

  const int early = min(kStages, strand.end_block - strand.first_block);
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage) fetch_weights(strand.first_block + stage, stage * stride);
  await_inputs();
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) {
    if (stage < early) fetch_inputs(strand.first_block + stage, stage * stride);
    commit_copies();
  }

#pragma unroll 1
  for (int block = strand.first_block, offset = 0; block < strand.end_block; ++block) {
    await_copies<kStages - 1>();
    __syncwarp();
    Fragment<kType> fragment;
    fragment.load(ring + offset);
    if (grouped) fragment.load_scales(ring + offset + kBlockBytes);
    uint32_t right[kOctets][2][4];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const uint32_t row =
          inputs + min(8 * octet + lane % 8, strand.rows - 1) * kStagedRowBytes + lane / 8 * 16;
      attention::load_matrices(right[octet][0], row + offset);
      attention::load_matrices(right[octet][1], row + offset + 64);
    }
    __syncwarp();
    if (block + kStages < strand.end_block) {
      fetch_weights(block + kStages, offset);
      fetch_inputs(block + kStages, offset);
    }
    commit_copies();
    offset = offset == (kStages - 1) * stride ? 0 : offset + stride;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t left[4];
      fragment.decode(step, grouped, left);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet)
        attention::multiply_add(sums[octet], left, right[octet][step / 2] + step % 2 * 2);
    }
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
