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
constexpr int stage_bytes(const WeightView& weight, int rows) {
  return blocks_in_turn(weight.type) * (weight.block_stride + (weight.affine ? 2 : 1) * kRecordRoom) +
         rows * staged_row_bytes(weight.type);
}
constexpr int ring_stages(DType type) { return type == DType::bf16 || bits_of(type) % 4 != 0 ? 3 : 4; }
constexpr int ring_bytes(const WeightView& weight, int rows) {
  return ring_stages(weight.type) * stage_bytes(weight, rows);
}

// Calls await_inputs once the first weights are on their way. `kOctets` bounds the rows, in eights.
template <typename Reader, int kOctets>
__device__ __forceinline__ void stream_strand(const WeightView& weight, const Strand& strand, std::byte* ring,
                                              float (&sums)[kOctets][4]) {
  constexpr int kStages = ring_stages(Reader::kType);
  constexpr int kTurn = blocks_in_turn(Reader::kType);
  constexpr int kRowBytes = staged_row_bytes(Reader::kType);
  constexpr int kRowLanes = 8 * kTurn;
  const int lane = lane_id();
  const uint32_t block_stride = Reader::stride(weight);
  const uint32_t scales_at = kTurn * block_stride;
  const uint32_t inputs_at = scales_at + kTurn * Reader::kStagedBytes;
  const uint32_t stride = kept(inputs_at + strand.rows * kRowBytes);
  const bool grouped = Reader::grouped(weight);
  const uint32_t base = shared_address(ring);

  const uint32_t weight_target = kept(base + 16 * lane);
  const std::byte* weights =
      kept(weight.data + int64_t{strand.tile} * weight.blocks * block_stride + 16 * lane);
  const ScaleCopier<Reader> scales(weight, strand.tile, lane);
  const auto fetch_weights = [&](uint32_t block, int offset) {
#pragma unroll
    for (int piece = 0; piece < kTurn * Reader::kMostBytes; piece += kPieceBytes) {
      if (piece + kPieceBytes <= kTurn * block_bytes(Reader::kType) || piece + 16 * lane < scales_at)
        copy_chunk(weight_target + offset + piece, weights + uint64_t{block} * block_stride + piece);
    }
    if (grouped && lane < scales.kChunks * kTurn)
      scales.copy(weight_target + offset + scales_at, weight, block);
  };
  const uint32_t input_target = kept(base + inputs_at + lane / kRowLanes * kRowBytes + lane % kRowLanes * 16);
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
  for (int octet = 0; octet < kOctets; ++octet) {
    const int row = min(8 * octet + lane % 8, strand.rows - 1);
    rows[octet] = kept(base + inputs_at + row * kRowBytes + lane / 8 * 16);
  }
#pragma unroll 1
  for (int block = strand.first_block, offset = 0; block < strand.end_block; block += kTurn) {
    await_copies<kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int part = 0; part < kTurn; ++part) {
      Reader fragment;
      const std::byte* own = ring + offset + part * block_stride;
      fragment.load(own);
      if (grouped) fragment.load_scales(weight, own, ring + offset + scales_at + part * Reader::kStagedBytes);
      uint32_t right[kOctets][2][4];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        const int half = 2 * part + i % 2;
        attention::load_matrices(right[i / 2][i % 2],
                                 offset + rows[i / 2] + half * kBlockCols);
      }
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
          fragment.decode(weight, step, grouped, left);
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet)
            attention::multiply_add(sums[octet], left, right[octet][step / 2] + step % 2 * 2);
        }
    }
    offset = offset == (kStages - 1) * stride ? 0 : offset + stride;
  }
}

// Leaves the strand's sums in its ring, as [row, 8] pairs. `kRows` bounds its rows.
template <int kRows>
__device__ __forceinline__ void run_strand(const WeightView& weight, const Strand& strand, std::byte* ring) {
  const float2 scales = row_scales_at(weight, strand.tile, lane_id());
  constexpr int kOctets = ceil_div(kRows, 8);
  float sums[kOctets][4] = {};
  with_fragment(weight, [&](auto tag) { stream_strand<typename decltype(tag)::type>(weight, strand, ring, sums); });
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i) {
    const int row = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
    reinterpret_cast<float2*>(ring)[row * 8 + lane_id() / 4] = {sums[i / 2][i % 2] * scales.x,
                                                                sums[i / 2][i % 2 + 2] * scales.y};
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
