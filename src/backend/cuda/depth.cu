// The operations with which rows leave early.
#include <algorithm>

#include "backend/cuda/elements.cuh"
#include "backend/cuda/rows.h"

namespace hysparse::cuda {
namespace {

constexpr int kDepthThreads = 512;

// Only bf16 updates come in eights, which spares the loops a branch.
template <int kSize>
__global__ void __launch_bounds__(kDepthThreads) measure_update_kernel(const MeasureUpdate op) {
  __shared__ float warp_totals[3][32];
  await_inputs();
  const int cols = op.sums.cols;
  const int64_t first = int64_t{blockIdx.x} * cols;
  const auto update_at = [&](int col) {
    return load<kSize>(op.update.data, kSize > 1 ? DType::bf16 : op.update.type, first + col);
  };
  float factor = 1;
  if (op.update_norm != nullptr) {
    float squares = 0;
    for (int col = kSize * threadIdx.x; col < cols; col += kSize * blockDim.x)
      squares = dot(update_at(col), update_at(col), squares);
    factor = rsqrtf(sum_over_block(squares) / cols + op.epsilon);
  }
  float entropy = 0;
  float before = 0;
  float added = 0;
  const int heads = op.output != nullptr ? op.entropies.cols : 0;
  for (int head = blockDim.x - 1 - threadIdx.x; head < heads; head += blockDim.x)
    entropy += static_cast<const float*>(op.entropies.data)[int64_t{blockIdx.x} * heads + head];
  for (int col = kSize * threadIdx.x; col < cols; col += kSize * blockDim.x) {
    Floats<kSize> sums = load<kSize>(static_cast<const float*>(op.sums.data), first + col);
    Floats<kSize> update = update_at(col);
    if (op.update_norm != nullptr) update = update * factor * load<kSize>(op.update_norm, col);
    before = dot(sums, sums, before);
    added = dot(update, update, added);
    add_scaled(sums, 1, update);
    store(op.sums.data, DType::f32, first + col, sums);
  }
  if (op.output == nullptr) return;
  float totals[] = {entropy, before, added};
#pragma unroll
  for (int i = 0; i < 3; ++i) warp_totals[i][warp_id()] = sum_over_lanes<32>(totals[i]);
  __syncthreads();
  if (warp_id() > 0) return;
#pragma unroll
  for (int i = 0; i < 3; ++i)
    totals[i] = sum_over_lanes<32>(lane_id() < warp_count() ? warp_totals[i][lane_id()] : 0);
  if (lane_id() == 0)
    op.output[blockIdx.x] = {totals[0] / max(heads, 1), totals[1] > 0 ? sqrtf(totals[2] / totals[1]) : 0};
}

// Some columns of all the rows, counted in words.
template <typename Word>
struct Slab {
  Word* rows;
  Word* copy;
  const int32_t* order;
  int stride;
  int cols;
  int count;  // of words
};

// Gathers the rows that move into the copy, or puts them back.
template <typename Word>
__global__ void move_slab(const Slab<Word> slab, bool back) {
  await_inputs();
  const int index = thread_id();
  if (index >= slab.count) return;
  const int row = index / slab.cols;
  const int source = slab.order[row];
  if (source == row) return;
  Word& word = slab.rows[int64_t{back ? row : source} * slab.stride + index % slab.cols];
  if (back) {
    word = slab.copy[index];
  } else {
    slab.copy[index] = word;
  }
}

// A slab and its copy stay in L2, so memory sees each row once in each direction.
template <typename Word>
void permute_slabs(Context& context, const PermuteRows& op) {
  constexpr int kSlabWords = (8 << 20) / sizeof(Word);
  constexpr int kLineWords = 128 / sizeof(Word);
  const int rows = op.rows.rows;
  const int stride = op.rows.cols / (sizeof(Word) / 4);
  const int most = std::min(stride, round_up(ceil_div(kSlabWords, rows), kLineWords));
  auto* copy = static_cast<Word*>(context.scratch(int64_t{rows} * most * sizeof(Word)));
  for (int first = 0; first < stride; first += most) {
    const int cols = std::min(most, stride - first);
    const Slab<Word> slab{op.rows.as<Word>() + first, copy, op.order, stride, cols, rows * cols};
    for (const bool back : {false, true}) launch(context, move_slab<Word>, grid_for(slab.count), slab, back);
  }
}

}  // namespace

void measure_update(Context& context, const MeasureUpdate& op) {
  const bool wide = op.update.type == DType::bf16 && op.sums.cols % 8 == 0;
  const int threads = std::min(kDepthThreads, round_up(ceil_div(op.sums.cols, wide ? 8 : 1), 32));
  launch(context, wide ? measure_update_kernel<8> : measure_update_kernel<1>, {dim3(op.sums.rows), threads},
         op);
}

void permute_rows(Context& context, const PermuteRows& op) {
  if (op.rows.rows < 2) return;
  (op.rows.cols % 4 == 0 ? permute_slabs<uint4> : permute_slabs<uint32_t>)(context, op);
}

}  // namespace hysparse::cuda
