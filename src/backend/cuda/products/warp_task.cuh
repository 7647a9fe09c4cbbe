// A warp's part of a thin product: some blocks of one tile, times a few rows. The warp streams them through
// a ring of its own in shared memory, so it never waits for another.
#pragma once

#include "backend/cuda/mma.cuh"
#include "backend/cuda/products/copies.cuh"

namespace hysparse::cuda {

struct WarpTask {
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

// Adds a block's product with one or two rows. The eight columns of the right operand are the two rows at
// each of the four steps, and are zero at the other steps. So each lane gets the sums of the step whose
// factors it has, and applies those in f32: less work than scaling the weights, and it rounds nothing.
template <typename Reader>
__device__ __forceinline__ void add_by_steps(const WeightView& weight, const Reader& fragment,
                                             const uint32_t (&right)[2][4], float (&sums)[4]) {
  constexpr bool kPlain = !Reader::kAffine;  // INT4
  constexpr bool kOffsets = !has_table(Reader::kType);
  float products[4] = {};
  float inputs[4] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    uint32_t left[4];
    fragment.decode_codes(weight, step, left);
    attention::multiply_add(products, left, right[step / 2] + step % 2 * 2);
  }
  if constexpr (kOffsets) {
    constexpr uint32_t kOnes[4] = {kBf16OfOne, kBf16OfOne, kBf16OfOne, kBf16OfOne};
    const uint32_t all[2] = {right[0][0] | right[0][2] | right[1][0] | right[1][2],
                             right[0][1] | right[0][3] | right[1][1] | right[1][3]};
    attention::multiply_add(inputs, kOnes, all);
  }
  Affine own{};
  if constexpr (kPlain) {
    own.scale = unpack_pair(fragment.scales[0]);
  } else {
    own = fragment.stored.widen(weight, Reader::kTabled, Reader::kBias);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (kPlain) products[i] = fmaf(inputs[i], -136, products[i]);
    sums[i] = fmaf(products[i], i < 2 ? own.scale.x : own.scale.y, sums[i]);
    if (!kPlain && kOffsets) sums[i] = fmaf(inputs[i], i < 2 ? own.offset.x : own.offset.y, sums[i]);
  }
}

// Calls await_inputs once the first weights are on their way. `kOctets` bounds the rows, in eights.
template <typename Reader, bool kBySteps, int kOctets>
__device__ __forceinline__ void stream_warp_task(const WeightView& weight, const WarpTask& task,
                                                 std::byte* ring, float (&sums)[kOctets][4]) {
  constexpr int kStages = ring_stages(Reader::kType);
  constexpr int kTurn = blocks_in_turn(Reader::kType);
  constexpr int kRowBytes = staged_row_bytes(Reader::kType);
  constexpr int kRowLanes = 8 * kTurn;
  const int lane = lane_id();
  const uint32_t block_stride = Reader::stride(weight);
  const uint32_t scales_at = kTurn * block_stride;
  const uint32_t inputs_at = scales_at + kTurn * Reader::kStagedBytes;
  const uint32_t stride = kept(inputs_at + task.rows * kRowBytes);
  const bool grouped = Reader::grouped(weight);
  const uint32_t base = shared_address(ring);

  const uint32_t weight_target = kept(base + 16 * lane);
  const std::byte* weights =
      kept(weight.data + int64_t{task.tile} * weight.blocks * block_stride + 16 * lane);
  const ScaleCopier<Reader> scales(weight, task.tile, lane);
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
      kept(static_cast<const __nv_bfloat16*>(task.input) + lane / kRowLanes * weight.cols);
  const auto fetch_inputs = [&](int block, int offset) {
    const uint32_t col = block * kBlockCols + lane % kRowLanes * 8;
    const std::byte* source = inputs + uint64_t{min(col, weight.cols - 8U)} * 2;
    constexpr int kRowsAtOnce = 32 / kRowLanes;
#pragma unroll 1
    for (int row = lane / kRowLanes; row < task.rows; row += kRowsAtOnce) {
      copy_common_chunk(input_target + offset, source, col < weight.cols);
      if (kBySteps) break;
      offset += kRowsAtOnce * kRowBytes;
      source += kRowsAtOnce * 2 * weight.cols;
    }
  };

  const int early = min(kStages, (task.end_block - task.first_block) / kTurn);
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage) fetch_weights(task.first_block + stage * kTurn, stage * stride);
  const uint32_t zeros_at = inputs_at + kRowBytes - 16;  // the first row's padding
  if (kBySteps && lane < kStages) *reinterpret_cast<uint4*>(ring + lane * stride + zeros_at) = {};
  await_inputs();
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) {
    if (stage < early) fetch_inputs(task.first_block + stage * kTurn, stage * stride);
    commit_copies();
  }

  uint32_t rows[kOctets];
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const int row = min(kBySteps ? lane % 2 : 8 * octet + lane % 8, task.rows - 1);
    rows[octet] = kept(base + inputs_at + row * kRowBytes + lane / 8 * 16);
  }
  uint32_t halves[2 * kTurn];  // of the turn's blocks, if by steps
#pragma unroll
  for (int i = 0; kBySteps && i < 2 * kTurn; ++i)
    halves[i] = kept(lane % 8 / 2 == i % 2 * 2 + lane / 16 ? rows[0] + i * kBlockCols : base + zeros_at);
#pragma unroll 1
  for (int block = task.first_block, offset = 0; block < task.end_block; block += kTurn) {
    await_copies<kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int part = 0; part < kTurn; ++part) {
      Reader fragment;
      const std::byte* own = ring + offset + part * block_stride;
      fragment.load(own);
      const std::byte* staged = ring + offset + scales_at + part * Reader::kStagedBytes;
      if constexpr (kBySteps && !Reader::kAffine) {
        fragment.scales[0] = reinterpret_cast<const uint32_t*>(staged)[lane % 4 / 2 * 8 + lane / 4];
      } else if (grouped) {
        fragment.load_scales(weight, own, staged);
      }
      uint32_t right[kOctets][2][4];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        const int half = 2 * part + i % 2;
        attention::load_matrices(right[i / 2][i % 2],
                                 offset + (kBySteps ? halves[half] : rows[i / 2] + half * kBlockCols));
      }
      if (part == kTurn - 1) {
        __syncwarp();
        if (block + kStages * kTurn < task.end_block) {
          fetch_weights(block + kStages * kTurn, offset);
          fetch_inputs(block + kStages * kTurn, offset);
        }
        commit_copies();
      }
      if constexpr (kBySteps) {
        add_by_steps(weight, fragment, right[0], sums[0]);
      } else {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          uint32_t left[4];
          fragment.decode(weight, step, grouped, left);
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet)
            attention::multiply_add(sums[octet], left, right[octet][step / 2] + step % 2 * 2);
        }
      }
    }
    offset = offset == (kStages - 1) * stride ? 0 : offset + stride;
  }
#pragma unroll
  for (int i = 0; i < (kBySteps ? 8 : 0); ++i)
    sums[0][i / 2] += __shfl_xor_sync(kAllLanes, sums[0][i / 2], 1 + i % 2);
}

// Streams a matrix in the layout of Q4_K, Q5_K or Q6_K, or else returns false. The loop waits for its
// instructions, and has far fewer where the compiler knows the layout.
template <typename Reader>
__device__ __forceinline__ bool stream_k_quant(WeightView weight, const WarpTask& task, std::byte* ring,
                                               float (&sums)[1][4]) {
  constexpr bool kAdded = Reader::kType != DType::int6;
  constexpr MatrixFormat kLayout{.type = Reader::kType,
                                 .group = 256,
                                 .subgroup = kAdded ? 32 : 16,
                                 .offsets = kAdded ? Offsets::added : Offsets::none};
  if (weight.group != kLayout.group || weight.subgroup != kLayout.subgroup ||
      weight.offsets != kLayout.offsets)
    return false;
  weight.describe_factors(kLayout);
  stream_warp_task<Reader, true>(weight, task, ring, sums);
  return true;
}

// Leaves `factor` times the task's sums in its ring, as [row, 8] pairs. `kRows` bounds its rows.
template <int kRows>
__device__ __forceinline__ void run_warp_task(const WeightView& weight, const WarpTask& task, std::byte* ring,
                                              float factor = 1) {
  const float2 scales = row_scales_at(weight, task.tile, lane_id());
  constexpr int kOctets = ceil_div(kRows, 8);
  float sums[kOctets][4] = {};
  with_fragment(weight, [&](auto tag) {
    using Reader = typename decltype(tag)::type;
    constexpr bool kBySteps = (Reader::kAffine || Reader::kType == DType::int4) && kRows <= 2;
    if constexpr (kBySteps && Reader::kAffine && centre_of(Reader::kType) != 0) {
      if (stream_k_quant<Reader>(weight, task, ring, sums)) return;
    }
    stream_warp_task<Reader, kBySteps>(weight, task, ring, sums);
  });
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i) {
    const int row = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
    reinterpret_cast<float2*>(ring)[row * 8 + lane_id() / 4] = {sums[i / 2][i % 2] * scales.x * factor,
                                                                sums[i / 2][i % 2 + 2] * scales.y * factor};
  }
}

// The total of one pair over the rings of all the block's warps.
__device__ inline float2 sum_warp_tasks(const std::byte* rings, int ring_bytes, int index) {
  float2 total{0, 0};
#pragma unroll 4
  for (int warp = 0; warp < warp_count(); ++warp) {
    const float2 part = reinterpret_cast<const float2*>(rings + warp * ring_bytes)[index];
    total = {total.x + part.x, total.y + part.y};
  }
  return total;
}

}  // namespace hysparse::cuda
