// The gate and up projections of a few rows. A block of threads takes 16 rows of weights, wherever they lie,
// and its warps share the columns. The order of a product's terms is free, so each lane reads 16 consecutive
// bytes straight into its operands.
#include <algorithm>

#include "backend/cuda/mma.cuh"
#include "backend/cuda/neurons/elements.cuh"
#include "backend/cuda/neurons/masks.cuh"
#include "backend/cuda/products/outputs.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kProjectWarps = 4;
constexpr int kChunksAtOnce = 4;

// One of a lane's two rows of weights.
struct LaneRow {
  const std::byte* data;
  const uint16_t* scales;
  bool present;

  __device__ LaneRow(const NeuronMatrix& matrix, int neuron)
      : data(neuron_row(matrix, neuron)),
        scales(static_cast<const uint16_t*>(matrix.scales) + neuron * matrix.groups),
        present(neuron != kNoNeuron) {}
};

// Calls await_inputs, if `early`, once the first weights are on their way.
template <DType kType, bool kGrouped>
__device__ __forceinline__ void stream_rows(const NeuronPass& pass, const LaneRow (&rows)[2], bool early,
                                            float (&sums)[4]) {
  constexpr int kPairsInWord = Fragment<kType>::kPairsInWord;
  constexpr int kChunkCols = 8 * kPairsInWord;
  constexpr int kWarpCols = 4 * kChunksAtOnce * kChunkCols;
  const int hidden = pass.up.hidden;
  const auto* input =
      static_cast<const __nv_bfloat16*>(pass.input.data) + min(lane_id() / 4, pass.input.rows - 1) * hidden;
#pragma unroll 1
  for (int first = warp_id() * kWarpCols; first < hidden; first += warp_count() * kWarpCols) {
    const auto col_of = [&](int chunk) { return first + (4 * chunk + lane_id() % 4) * kChunkCols; };
    uint32_t words[kChunksAtOnce][2][4];
    uint32_t scales[kChunksAtOnce][2];
#pragma unroll
    for (int i = 0; i < 2 * kChunksAtOnce; ++i) {
      const LaneRow& row = rows[i / kChunksAtOnce];
      const int col = col_of(i % kChunksAtOnce);
      const bool wanted = row.present && col < hidden;
      stream_words(words[i % kChunksAtOnce][i / kChunksAtOnce], row.data + col / kChunkCols * 16, wanted);
      if (kGrouped)
        scales[i % kChunksAtOnce][i / kChunksAtOnce] =
            wanted ? __ldg(row.scales + __umulhi(col, pass.up.group_reciprocal)) : 0;
    }
    if (early) await_inputs();
    early = false;
#pragma unroll
    for (int chunk = 0; chunk < kChunksAtOnce; ++chunk) {
#pragma unroll
      for (int octet = 0; octet < kPairsInWord; ++octet) {
        Pairs<8> right{};
        if (col_of(chunk) < hidden)
          right = *reinterpret_cast<const Pairs<8>*>(input + col_of(chunk) + 8 * octet);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          uint32_t left[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int pair = 4 * octet + 2 * step + i / 2;
            left[i] = decode_pair<kType>(words[chunk][i % 2][pair / kPairsInWord], pair % kPairsInWord);
            if (kGrouped) left[i] = multiply_pairs(left[i], __byte_perm(scales[chunk][i % 2], 0, 0x1010));
          }
          attention::multiply_add(sums, left, right.at + 2 * step);
        }
      }
    }
  }
  if (early) await_inputs();
}

// Memory would idle while neurons are chosen. So in each run of groups, the best, which is all but sure to
// stay, is sent for as far as L2. The gates are two kernels old, and complete, as the masks are in down.cu.
__device__ void prefetch_best_of_run(const NeuronPass& pass, Projection projection, int run) {
#if __CUDA_ARCH__ >= 900
  const int first = (warp_id() * gridDim.x + blockIdx.x) * run * pass.group;
  if (run == 0 || first + run * pass.group > pass.width()) return;
  const float* gates = static_cast<const float*>(pass.gates.data) + first + lane_id() * pass.group;
  float score = 0;
#pragma unroll 16
  for (int i = 0; lane_id() < run && i < pass.group; ++i)
    score += fabsf(gated(pass.activation, __ldcg(gates + i), 1));
  const uint32_t best = __reduce_max_sync(kAllLanes, (__float_as_uint(score) & ~31U) | (31 - lane_id()));
  const int neuron = first + (31 - best % 32) * pass.group + lane_id();
  const auto prefetch = [&](const NeuronMatrix& matrix) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(neuron_row(matrix, neuron)),
                 "r"(matrix.row_bytes));
  };
  if (lane_id() >= pass.group) return;
  prefetch(pass.up);
  if (projection == Projection::neurons) prefetch(pass.gate);
#endif
}

template <DType kType, bool kGrouped>
__global__ void __launch_bounds__(32 * kProjectWarps, 6)
    project_tile(const __grid_constant__ NeuronPass pass, Projection projection, int run) {
  extern __shared__ uint32_t kept_words[];
  __shared__ int32_t neurons[kTileRows];
  __shared__ float warp_sums[kProjectWarps][kFewRows][kTileRows];
  const bool both = projection == Projection::neurons;
  const int count = both ? kTileRows / 2 : kTileRows;
  const int first = blockIdx.x * count;
  const bool all = projection == Projection::gates || pass.masks == nullptr;
  if (const int i = threadIdx.x; i < count)
    neurons[i] = all && first + i < pass.width() ? first + i : kNoNeuron;
  if (all) {
    __syncthreads();
  } else {
    prefetch_best_of_run(pass, projection, run);
    await_inputs();
    KeptNeurons(pass, 1, true, kept_words).list(first, count, neurons);
    if (neurons[0] == kNoNeuron) return;
  }
  const NeuronMatrix& upper = projection == Projection::ups ? pass.up : pass.gate;
  const NeuronMatrix& lower = projection == Projection::gates ? pass.gate : pass.up;
  const LaneRow rows[] = {{upper, neurons[lane_id() / 4]}, {lower, neurons[(lane_id() / 4 + 8) % count]}};

  // What this thread finishes. It asks for what that needs now, so as not to wait at the end.
  const int row = threadIdx.x / kTileRows;
  const int place = threadIdx.x % kTileRows;
  const int neuron = row < pass.input.rows && place < count ? neurons[place] : kNoNeuron;
  const int at = row * pass.width() + neuron;
  float2 scales{1, 1};
  float gate = 0;
  bool stays = true;
  if (neuron != kNoNeuron) {
    if (kType != DType::bf16 && !kGrouped)
      scales = {static_cast<const float*>(upper.scales)[neuron],
                static_cast<const float*>(lower.scales)[neuron]};
    if (!all) stays = keeps(pass, row, neuron);
    if (projection == Projection::ups) gate = static_cast<const float*>(pass.gates.data)[at];
  }

  float sums[4] = {};
  stream_rows<kType, kGrouped>(pass, rows, all, sums);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    warp_sums[warp_id()][lane_id() % 4 * 2 + i % 2][lane_id() / 4 + i / 2 * 8] = sums[i];
  __syncthreads();
  if (neuron == kNoNeuron) return;
  float2 total{0, 0};
  for (int warp = 0; warp < warp_count(); ++warp)
    total = {total.x + warp_sums[warp][row][place], total.y + warp_sums[warp][row][place ^ 8]};
  total = {total.x * scales.x, total.y * scales.y};
  if (projection == Projection::gates) {
    static_cast<float*>(pass.gates.data)[at] = total.x;
  } else {
    const float value = gated(pass.activation, both ? total.x : gate, both ? total.y : total.x);
    store(pass.hidden.data, DType::bf16, at, stays ? value : 0);
  }
}

}  // namespace

void project_few(Context& context, const NeuronPass& pass, Projection projection) {
  const int tiles = ceil_div(pass.width(), projection == Projection::neurons ? kTileRows / 2 : kTileRows);
  constexpr int64_t kBytesWhileChoosing = int64_t{24} << 20;
  constexpr int kShortestRun = 4;
  const int64_t bytes =
      int64_t{pass.width()} * pass.up.row_bytes * (projection == Projection::neurons ? 2 : 1);
  const int run =
      context.overlap_launches ? std::clamp<int>(ceil_div(bytes, kBytesWhileChoosing), kShortestRun, 32) : 0;
  with_packed_type(pass.up.type, [&](auto tag) {
    launch(context,
           pass.up.grouped() ? project_tile<tag(), tag() != DType::bf16> : project_tile<tag(), false>,
           {dim3(tiles), 32 * kProjectWarps, 4 * KeptNeurons::shared_words(pass)}, pass, projection, run);
  });
}

}  // namespace hysparse::cuda
