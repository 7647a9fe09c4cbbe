// The operations with which rows leave early. A block of threads takes a row.
#include "backend/cuda/elements.cuh"
#include "backend/cuda/products/outputs.cuh"
#include "backend/cuda/rows.h"

namespace hysparse::cuda {
namespace {

constexpr int kDepthThreads = 256;

__global__ void measure_update_kernel(const MeasureUpdate op) {
  await_inputs();
  const int cols = op.sums.cols;
  const int64_t first = int64_t{blockIdx.x} * cols;
  float* sums = static_cast<float*>(op.sums.data) + first;
  const auto update_at = [&](int col) { return element_at(op.update.data, op.update.type, first + col); };
  float factor = 1;
  if (op.update_norm != nullptr) {
    float squares = 0;
    for (int col = threadIdx.x; col < cols; col += kDepthThreads) squares += update_at(col) * update_at(col);
    factor = rsqrtf(sum_over_block(squares) / cols + op.epsilon);
  }
  float before = 0;
  float added = 0;
  for (int col = threadIdx.x; col < cols; col += kDepthThreads) {
    const float update = update_at(col) * (op.update_norm != nullptr ? factor * op.update_norm[col] : 1);
    before += sums[col] * sums[col];
    added += update * update;
    sums[col] += update;
  }
  if (op.output == nullptr) return;
  const int heads = op.entropies.cols;
  float entropy = 0;
  for (int head = threadIdx.x; head < heads; head += kDepthThreads)
    entropy += static_cast<const float*>(op.entropies.data)[int64_t{blockIdx.x} * heads + head] / heads;
  entropy = sum_over_block(entropy);
  before = sum_over_block(before);
  added = sum_over_block(added);
  if (threadIdx.x == 0) op.output[blockIdx.x] = {entropy, before > 0 ? sqrtf(added / before) : 0};
}

__global__ void gather_rows_kernel(const float* source, const PermuteRows op) {
  await_inputs();
  const int64_t cols = op.rows.cols;
  for (int col = threadIdx.x; col < cols; col += kDepthThreads)
    static_cast<float*>(op.rows.data)[blockIdx.x * cols + col] = source[op.order[blockIdx.x] * cols + col];
}

}  // namespace

void measure_update(Context& context, const MeasureUpdate& op) {
  launch(context, measure_update_kernel, {dim3(op.sums.rows), kDepthThreads}, op);
}

void permute_rows(Context& context, const PermuteRows& op) {
  const int64_t bytes = bytes_of(DType::f32, int64_t{op.rows.rows} * op.rows.cols);
  void* copy = context.scratch(bytes);
  check(cudaMemcpyAsync(copy, op.rows.data, bytes, cudaMemcpyDeviceToDevice, context.stream));
  launch(context, gather_rows_kernel, {dim3(op.rows.rows), kDepthThreads}, static_cast<const float*>(copy),
         op);
}

}  // namespace hysparse::cuda
