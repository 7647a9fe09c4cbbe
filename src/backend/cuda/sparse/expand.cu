// Puts the zeros back, for products with so many rows that the dense tensor cores beat any gathering. A block
// of threads draws a patch of one strip in shared memory, and then writes it in the packed layout.
#include "backend/cuda/sparse/readers.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kPatchWarps = 8;
constexpr int kPatchCols = kPatchWarps * kSparseChunk;

using Patch = __nv_bfloat16[kStripRows][kPatchCols + 2];

// The row that products see a slot as.
__device__ int row_of_slot(const SparsePanels& layout, int slot) {
  constexpr int kHalf = kSparseSlots / 2;
  return layout.gated ? slot % kHalf * 2 + slot / kHalf : slot;
}

template <Sparsity kSparsity, DType kType>
__device__ void draw_windows(const SparsePanels& layout, const std::byte* panel, int first_col,
                             Patch& patch) {
  const int chunk = first_col / kSparseChunk + warp_id();
  if (chunk >= layout.chunks()) return;
  KeptChunk<kSparsity, kType> weights;
  weights.load(layout, panel, chunk);
  __nv_bfloat16* row = patch[row_of_slot(layout, lane_id())] + warp_id() * kSparseChunk;
#pragma unroll
  for (int i = 0; i < kKeptInChunk; ++i)
    row[weights.column(i)] = __float2bfloat16(weights.value(i) * weights.scale);
}

template <DType kType>
__device__ void draw_blocks(const SparsePanels& layout, const std::byte* panel, int first_col, Patch& patch) {
  static_assert(kPatchWarps == kSparseStrips);
  const std::byte* strip = KeptBlock<kType>::strip_at(layout, panel, warp_id());
  for (int index = lane_id(); index < layout.blocks(); index += 32) {
    const int col = KeptBlock<kType>::column_of(strip, index) - first_col;
    if (col >= kPatchCols) break;
    if (col < 0) continue;
    KeptBlock<kType> block;
    block.load(layout, strip, index);
    const Floats<4> scales = block.scales(layout, panel, warp_id());
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      patch[row_of_slot(layout, 4 * warp_id() + i / 4)][col + i % 4] =
          __float2bfloat16(block.value(i / 4, i % 4) * scales.at[i / 4]);
    }
  }
}

template <Sparsity kSparsity, DType kType>
__global__ void __launch_bounds__(32 * kPatchWarps) expand_patch(SparseView weight, WeightView dense) {
  __shared__ __align__(4) Patch patch;
  const int strip = blockIdx.x;
  const int first_col = blockIdx.y * kPatchCols;
  for (int i = threadIdx.x; i < sizeof(Patch) / 4; i += blockDim.x) reinterpret_cast<uint32_t*>(patch)[i] = 0;
  __syncthreads();
  const std::byte* panel = weight.data + strip * weight.layout.panel_bytes();
  if constexpr (kSparsity == Sparsity::blocks) {
    draw_blocks<kType>(weight.layout, panel, first_col, patch);
  } else {
    draw_windows<kSparsity, kType>(weight.layout, panel, first_col, patch);
  }
  __syncthreads();
  await_inputs();
  const int half = warp_id() % 2;
  const int block = first_col / kBlockCols + warp_id() / 2;
  if (block >= dense.blocks) return;
  const auto pair = [&](int row, int col) {
    return *reinterpret_cast<const uint32_t*>(
        &patch[first_row_of(half, lane_id()) + row][warp_id() / 2 * kBlockCols + col + lane_id() % 4 * 2]);
  };
  std::byte* target =
      dense.data + (int64_t{2 * strip + half} * dense.blocks + block) * block_bytes(DType::bf16);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    reinterpret_cast<uint4*>(target + step * kPieceBytes)[lane_id()] = {
        pair(0, 16 * step), pair(1, 16 * step), pair(0, 16 * step + 8), pair(1, 16 * step + 8)};
  }
}

// Products fetch weights before they await the kernel before them, so that must not be the one that writes
// these.
__global__ void await_expansion() { await_inputs(); }

}  // namespace

void expand(Context& context, const SparseView& weight, const WeightView& dense) {
  const dim3 blocks(dense.tiles / 2, ceil_div(dense.cols, kPatchCols));
  with_sparse_format(weight.layout.format, [&](auto pattern, auto type) {
    launch(context, expand_patch<pattern(), type()>, {blocks, 32 * kPatchWarps}, weight, dense);
  });
  launch(context, await_expansion, {dim3(1), 1});
}

}  // namespace hysparse::cuda
