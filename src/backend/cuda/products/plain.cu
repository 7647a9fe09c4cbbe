// Products in f32 arithmetic, for f32 activations and for sizes that the tensor-core kernels do not take.
#include "backend/cuda/products/blocks.cuh"
#include "backend/cuda/products/outputs.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kSide = 64;  // of a block's outputs; each thread has four by four
constexpr int kDepth = 16;
constexpr int kThreads = kSide * kSide / 16;

__global__ void __launch_bounds__(kThreads) multiply_square(Multiplication product, int rows_in_batch) {
  __shared__ __align__(16) float inputs[kDepth][kSide + 4];
  __shared__ __align__(16) float weights[kDepth][kSide + 4];
  await_inputs();
  if (blockIdx.x >= batch_count(product, rows_in_batch)) return;
  const WeightView& weight = product.weight;
  const Batch batch = batch_at(product, blockIdx.x, rows_in_batch);
  const int first_row = blockIdx.z * kSide;
  const int first_out = blockIdx.y * kSide;
  if (first_row >= batch.rows) return;
  const int across = threadIdx.x % 16;
  const int down = threadIdx.x / 16;
  Floats<4> sums[4] = {};
  for (int col = across; col - across < weight.cols; col += kDepth) {
    for (int i = down; i < kSide; i += 16) {
      float input = 0;
      float factor = 0;
      if (col < weight.cols && first_row + i < batch.rows) {
        const int64_t row = input_row(product, batch.first + first_row + i);
        input = element_at(product.input.data, product.input.type, row * weight.cols + col);
      }
      if (col < weight.cols && first_out + i < weight.rows)
        factor = plain_element(weight, int64_t{batch.expert} * weight.rows + weight.source_row(first_out + i),
                               col);
      inputs[across][i] = input;
      weights[across][i] = factor;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        add_scaled(sums[i], inputs[k][4 * down + i], load<4>(weights[k], 4 * across));
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = first_row + 4 * down + i / 2;
    const float* pair = sums[i / 2].at + i % 2 * 2;
    if (row < batch.rows)
      store_pair(product, batch.first + row, first_out + 4 * across + i % 2 * 2, {pair[0], pair[1]},
                 batch.expert);
  }
}

}  // namespace

void multiply_plain(Context& context, const Multiplication& product) {
  const int rows = product.grouping.batches != nullptr ? batch_rows(context) : kSide;
  const dim3 blocks(batch_bound(product, rows), ceil_div(product.weight.rows, kSide), ceil_div(rows, kSide));
  launch(context, multiply_square, {blocks, kThreads}, product, rows);
}

}  // namespace hysparse::cuda
