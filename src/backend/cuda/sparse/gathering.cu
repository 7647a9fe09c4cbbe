// Products of a few rows with weights in panels: each kept weight fetches its own input. A block of threads
// takes one panel, and loads its next weights while it multiplies the present ones.
#include "backend/cuda/products/outputs.cuh"
#include "backend/cuda/sparse/readers.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kGatheringWarps = 16;
constexpr int kGatheringRows = 4;

template <int kRows>
using SlotSums = float[kGatheringWarps][kRows][kSparseSlots];

struct GatheringTask {
  const SparsePanels& layout;
  const std::byte* panel;
  const Rows& input;
  int first_row;
  int last_row;

  // Rows past the last repeat it.
  __device__ int64_t origin(int row) const { return int64_t{min(first_row + row, last_row)} * input.cols; }
};

// The warps take turns at the chunks. Each lane has a slot, and passes one column's input to those that want
// it.
template <Sparsity kSparsity, DType kType, int kRows>
__device__ __forceinline__ void gather_windows(const GatheringTask& task, SlotSums<kRows>& results) {
  constexpr int kAhead = kType == DType::int4 ? 4 : 2;
  const int chunks = task.layout.chunks();
  KeptChunk<kSparsity, kType> upcoming[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i)
    upcoming[i].load(task.layout, task.panel, min(warp_id() + i * warp_count(), chunks - 1));
  await_inputs();
  float sums[kRows] = {};
  for (int first = warp_id(); first < chunks; first += kAhead * warp_count()) {
    float inputs[kAhead][kRows];
#pragma unroll
    for (int i = 0; i < kAhead * kRows; ++i) {
      const int col = min(first + i / kRows * warp_count(), chunks - 1) * kSparseChunk + lane_id();
      inputs[i / kRows][i % kRows] =
          element_at(task.input.data, task.input.type, task.origin(i % kRows) + col);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int chunk = first + i * warp_count();
      if (chunk >= chunks) break;
      const KeptChunk<kSparsity, kType> present = upcoming[i];
      if (const int next = chunk + kAhead * warp_count(); next < chunks)
        upcoming[i].load(task.layout, task.panel, next);
      float parts[kRows] = {};
#pragma unroll
      for (int index = 0; index < kKeptInChunk; ++index) {
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          parts[row] += present.value(index) * __shfl_sync(kAllLanes, inputs[i][row], present.column(index));
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) sums[row] += parts[row] * present.scale;
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) results[warp_id()][row][lane_id()] = sums[row];
}

// Some warps share each strip, and each lane takes whole blocks.
template <DType kType, int kRows>
__device__ __forceinline__ void gather_blocks(const GatheringTask& task, SlotSums<kRows>& results) {
  constexpr int kAhead = 2;
  const int strip_lanes = blockDim.x / kSparseStrips;
  const int strip = threadIdx.x / strip_lanes;
  const int blocks = task.layout.blocks();
  const std::byte* source = KeptBlock<kType>::strip_at(task.layout, task.panel, strip);
  KeptBlock<kType> upcoming[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i)
    upcoming[i].load(task.layout, source, min(threadIdx.x % strip_lanes + i * strip_lanes, blocks - 1));
  await_inputs();
  Floats<4> sums[kRows] = {};
  for (int first = threadIdx.x % strip_lanes; first < blocks; first += kAhead * strip_lanes) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int block = first + i * strip_lanes;
      if (block >= blocks) break;
      const KeptBlock<kType> present = upcoming[i];
      if (const int next = block + kAhead * strip_lanes; next < blocks)
        upcoming[i].load(task.layout, source, next);
      const Floats<4> scales = present.scales(task.layout, task.panel, strip);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Floats<4> inputs =
            load<4>(task.input.data, task.input.type, task.origin(row) + present.first_column);
#pragma unroll
        for (int slot = 0; slot < 4; ++slot) {
          const Floats<4> weights{present.value(slot, 0), present.value(slot, 1), present.value(slot, 2),
                                  present.value(slot, 3)};
          sums[row].at[slot] += dot(weights, inputs) * scales.at[slot];
        }
      }
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    float own = 0;
#pragma unroll
    for (int slot = 0; slot < 4; ++slot) {
      const float total = sum_over_lanes<32>(sums[row].at[slot]);
      if (lane_id() == 4 * strip + slot) own = total;
    }
    results[warp_id()][row][lane_id()] = own;
  }
}

template <Sparsity kSparsity, DType kType, int kRows>
__global__ void __launch_bounds__(32 * kGatheringWarps, kRows == 1 ? 2 : 1)
    multiply_sparse_panel(const __grid_constant__ SparseMultiplication sparse) {
  __shared__ SlotSums<kRows> results;
  const SparsePanels& layout = sparse.weight.layout;
  const Multiplication& product = sparse.product;
  // Blocks that run together share a panel, so that it comes from memory once.
  const int batches = ceil_div(product.output.rows, kRows);
  const int panel = blockIdx.x / batches;
  const int first_row = blockIdx.x % batches * kRows;
  const GatheringTask task{layout, sparse.weight.data + panel * layout.panel_bytes(), product.input,
                           first_row, product.output.rows - 1};
  if constexpr (kSparsity == Sparsity::blocks) {
    gather_blocks<kType, kRows>(task, results);
  } else {
    gather_windows<kSparsity, kType, kRows>(task, results);
  }
  __syncthreads();
  constexpr int kPairs = kSparseSlots / 2;
  const int row = threadIdx.x / kPairs;
  const int pair = threadIdx.x % kPairs;
  if (row >= kRows || first_row + row > task.last_row) return;
  float2 sums{0, 0};
  for (int warp = 0; warp < warp_count(); ++warp) {
    sums.x += results[warp][row][layout.gated ? pair : 2 * pair];
    sums.y += results[warp][row][layout.gated ? kPairs + pair : 2 * pair + 1];
  }
  store_pair(product, first_row + row, panel * kSparseSlots + 2 * pair, sums);
}

}  // namespace

void multiply_gathering(Context& context, const SparseMultiplication& sparse) {
  const int rows = sparse.product.output.rows;
  const dim3 blocks(sparse.weight.layout.count() * ceil_div(rows, kGatheringRows));
  // Smaller blocks, if that lets more of them start at once.
  const int warps = blocks.x > (rows == 1 ? 2 : 1) * context.sm_count ? kSparseStrips : kGatheringWarps;
  with_sparse_format(sparse.weight.layout.format, [&](auto pattern, auto type) {
    launch(context,
           rows == 1 ? multiply_sparse_panel<pattern(), type(), 1>
                     : multiply_sparse_panel<pattern(), type(), kGatheringRows>,
           {blocks, 32 * warps}, sparse);
  });
}

}  // namespace hysparse::cuda
