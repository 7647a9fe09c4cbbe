#include <algorithm>

#include "backend/cuda/elements.cuh"
#include "backend/cuda/rows.h"

namespace hysparse::cuda {
namespace {

template <int kSize>
__global__ void scale_elements(ScaleColumns op) {
  await_inputs();
  const int64_t index = thread_id() * kSize;
  if (index >= int64_t{op.input.rows} * op.input.cols) return;
  store(op.output.data, op.output.type, index,
        load<kSize>(op.input.data, op.input.type, index) * load<kSize>(op.weight, index % op.input.cols));
}

__global__ void move_elements(MoveColumns op) {
  await_inputs();
  const int64_t row = blockIdx.x;
  const int col = blockIdx.y * blockDim.x + threadIdx.x;
  if (col >= op.output.cols) return;
  const int64_t index = row * op.output.cols + col;
  const float value = element_at(op.input.data, op.input.type,
                                 row * op.input.cols + (op.order != nullptr ? op.order[col] : col));
  store(op.output.data, op.output.type, index,
        value + (op.accumulate ? element_at(op.output.data, op.output.type, index) : 0));
}

__global__ void copy_words(const uint4* source, uint4* target) {
  await_inputs();
  target[thread_id()] = source[thread_id()];
}

// A thread takes 16 columns at a time, and keeps its first ones in registers.
__global__ void round_row(Rows input, void* output, float* scales) {
  constexpr float kLargestFp8 = 448;
  constexpr int kRun = 16;
  await_inputs();
  const int64_t origin = int64_t{blockIdx.x} * input.cols;
  const int first = kRun * threadIdx.x;
  const auto read = [&](int col) { return load<kRun>(input.data, DType::bf16, origin + col); };
  const Floats<kRun> own = first < input.cols ? read(first) : Floats<kRun>{};
  float largest = 0;
  for (int col = first; col < input.cols; col += kRun * blockDim.x) {
    for (const float value : (col == first ? own : read(col)).at) largest = fmaxf(largest, fabsf(value));
  }
  const float scale = fmaxf(max_over_block(largest), 1e-30F) / kLargestFp8;
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
  for (int col = first; col < input.cols; col += kRun * blockDim.x) {
    const Floats<kRun> values = (col == first ? own : read(col)) * (1 / scale);
    Floats<kRun> ordered;
#pragma unroll
    for (int i = 0; i < kRun; ++i) ordered.at[i] = values.at[i / 4 * 2 + i % 2 + i / 2 % 2 * 8];
    store(output, DType::fp8, origin + col, ordered);
  }
}

}  // namespace

void scale_columns(Context& context, const ScaleColumns& op) {
  const bool wide = op.input.cols % 8 == 0;
  launch(context, wide ? scale_elements<8> : scale_elements<1>,
         grid_for(int64_t{op.input.rows} * op.input.cols / (wide ? 8 : 1)), op);
}

void move_columns(Context& context, const MoveColumns& op) {
  constexpr int kThreads = 256;
  launch(context, move_elements, {dim3(op.output.rows, ceil_div(op.output.cols, kThreads)), kThreads}, op);
}

void copy_by_kernel(Context& context, void* target, const void* source, int64_t bytes) {
  launch(context, copy_words, grid_for(bytes / 16), static_cast<const uint4*>(source),
         static_cast<uint4*>(target));
}

void round_rows(Context& context, const Rows& input, const Rows& output, float* scales) {
  const int threads = std::min(512, round_up(input.cols / 16, 32));
  launch(context, round_row, {dim3(input.rows), threads}, input, output.data, scales);
}

}  // namespace hysparse::cuda
