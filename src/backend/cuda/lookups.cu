// Residual blocks, and what models do with the rows that they look up. A block of threads takes a row, and a
// thread keeps to its own columns.
#include "backend/cuda/elements.cuh"
#include "backend/cuda/products/outputs.cuh"
#include "backend/cuda/rows.h"

namespace hysparse::cuda {
namespace {

constexpr int kLookupThreads = 256;

Grid block_for_each(const Rows& rows, int shared_floats = 0) {
  // The compiler reads shared floats four at a time.
  return {dim3(rows.rows), kLookupThreads, round_up(shared_floats, 4) * static_cast<int>(sizeof(float))};
}

__device__ int64_t index_in(const Rows& rows, int col) { return int64_t{blockIdx.x} * rows.cols + col; }
__device__ float get(const Rows& rows, int col) {
  return element_at(rows.data, rows.type, index_in(rows, col));
}
__device__ void put(const Rows& rows, int col, float value) {
  store(rows.data, rows.type, index_in(rows, col), value);
}

template <typename Term>
__device__ float sum_over_row(int cols, Term term) {
  float sum = 0;
  for (int col = threadIdx.x; col < cols; col += kLookupThreads) sum += term(col);
  return sum_over_block(sum);
}

template <typename Value>
__device__ float inverse_rms(int cols, float epsilon, Value value_at) {
  const float squares = sum_over_row(cols, [&](int col) {
    const float value = value_at(col);
    return value * value;
  });
  return rsqrtf(squares / cols + epsilon);
}

__device__ float inverse_rms(const Rows& rows, float epsilon) {
  return inverse_rms(rows.cols, epsilon, [&](int col) { return get(rows, col); });
}

__global__ void mix_blocks_kernel(const MixBlocks op) {
  extern __shared__ float logits[];
  await_inputs();
  const int hidden = op.output.cols;
  for (int col = threadIdx.x; op.update.data != nullptr && col < hidden; col += kLookupThreads) {
    const int target = op.target * hidden + col;
    put(op.blocks, target, get(op.update, col) + (op.opens ? 0 : get(op.blocks, target)));
  }
  float peak = -INFINITY;
  for (int index = 0; index < op.count; ++index) {
    const auto block = [&](int col) { return get(op.blocks, index * hidden + col); };
    const float match = sum_over_row(hidden, [&](int col) { return block(col) * op.query[col]; });
    const float logit = match * inverse_rms(hidden, op.epsilon, block);
    if (threadIdx.x == 0) logits[index] = logit;
    peak = fmaxf(peak, logit);
  }
  __syncthreads();
  const auto mixed = [&](int col) {
    float sum = 0;
    float mass = 0;
    for (int index = 0; index < op.count; ++index) {
      const float share = expf(logits[index] - peak);
      sum += share * get(op.blocks, index * hidden + col);
      mass += share;
    }
    return sum / mass;
  };
  const float factor = inverse_rms(hidden, op.epsilon, mixed);
  for (int col = threadIdx.x; col < hidden; col += kLookupThreads) put(op.output, col, mixed(col) * factor);
}

__global__ void add_update_kernel(const AddUpdate op) {
  await_inputs();
  const bool updates = op.update.data != nullptr;
  const float factor = updates ? inverse_rms(op.update, op.epsilon) : 0;
  for (int col = threadIdx.x; col < op.sums.cols; col += kLookupThreads) {
    float sum = op.opens ? 0 : get(op.sums, col);
    if (updates) sum += get(op.update, col) * factor * op.update_norm[col];
    if (op.scale != nullptr) sum *= *op.scale;
    put(op.sums, col, sum);
    if (op.copy.data != nullptr) put(op.copy, col, sum);
  }
}

__global__ void gate_rows_kernel(const GateRows op) {
  await_inputs();
  for (int col = threadIdx.x; col < op.output.cols; col += kLookupThreads) {
    put(op.output, col, gated(op.activation, get(op.gates, col), get(op.values, col)));
  }
}

__global__ void gate_by_match_kernel(const GateByMatch op) {
  await_inputs();
  const int cols = op.keys.cols;
  float match = sum_over_row(cols, [&](int col) { return get(op.queries, col) * get(op.keys, col); });
  match *= inverse_rms(op.queries, op.epsilon) * rsqrtf(cols);
  match *= inverse_rms(op.keys, op.epsilon);
  const float gate = gate_of(copysignf(sqrtf(fabsf(match) + 1e-6F), match));
  for (int col = threadIdx.x; col < op.values.cols; col += kLookupThreads)
    put(op.values, col, get(op.values, col) * gate);
}

__global__ void convolve_kernel(const Convolve op) {
  await_inputs();
  const int row = blockIdx.x;
  const Span* span = op.spans.data;
  while (row >= span->first_row + span->rows) ++span;
  const int position = span->first_position + row - span->first_row;
  const int cols = op.output.cols;
  for (int col = threadIdx.x; col < cols; col += kLookupThreads) {
    const auto entry = [&](const void* entries, int at) {
      return element_at(entries, op.cache.type,
                        int64_t{span->window_slots[at - span->window_start]} * cols + col);
    };
    float sum = 0;
    for (int back = 0; back < op.taps && back * op.dilation <= position - span->window_start; ++back) {
      sum += op.weight[(col + 1) * op.taps - 1 - back] * entry(op.cache.keys, position - back * op.dilation);
    }
    put(op.output, col, entry(op.cache.values, position) + sum * gate_of(sum));
  }
}

}  // namespace

void mix_blocks(Context& context, const MixBlocks& op) {
  launch(context, mix_blocks_kernel, block_for_each(op.output, op.count), op);
}

void add_update(Context& context, const AddUpdate& op) {
  launch(context, add_update_kernel, block_for_each(op.sums), op);
}

void gate_rows(Context& context, const GateRows& op) {
  launch(context, gate_rows_kernel, block_for_each(op.output), op);
}

void gate_by_match(Context& context, const GateByMatch& op) {
  launch(context, gate_by_match_kernel, block_for_each(op.values), op);
}

void convolve(Context& context, const Convolve& op) {
  launch(context, convolve_kernel, block_for_each(op.output), op);
}

}  // namespace hysparse::cuda
