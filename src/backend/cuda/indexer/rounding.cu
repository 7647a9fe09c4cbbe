// NVFP4 of entries, queries and summaries. Sixteen lanes share a block.
#include "backend/cuda/elements.cuh"
#include "backend/cuda/indexer/indexer.h"

namespace hysparse::cuda {
namespace {

// Every lane of the warp must call it.
__device__ float in_nvfp4(float value) {
  const float largest = max_over_lanes<kNvfp4Block>(fabsf(value));
  const auto scale = static_cast<float>(__nv_fp8_e4m3(fmaxf(__fdiv_rn(largest, 6), 0x1p-9F)));
  const float size = fminf(fabsf(__fdiv_rn(value, scale)), 6);
  const float step = size < 2 ? 0.5F : size < 4 ? 1 : 2;
  return isnan(value) ? value : copysignf(rintf(size / step) * step, value) * scale;
}

__global__ void round_entry_elements(RoundEntries op) {
  await_inputs();
  const CacheView& cache = op.cache;
  const int key_cols = cache.heads * cache.key_dim;
  const int value_cols = cache.heads * cache.value_dim;
  const int64_t row = thread_id() / (key_cols + value_cols);
  const int col = thread_id() % (key_cols + value_cols);
  const int64_t slot = row < op.count ? op.slots[row] : kNoSlot;
  void* entries = col < key_cols ? cache.keys : cache.values;
  const int64_t at = col < key_cols ? slot * key_cols + col : slot * value_cols + col - key_cols;
  const float value = slot != kNoSlot ? element_at(entries, cache.type, at) : 0;
  const float rounded = in_nvfp4(value);
  if (slot == kNoSlot) return;
  store(entries, cache.type, at, rounded);
  if (op.unrounded.keys != nullptr && col < cache.key_dim)
    store(op.unrounded.keys, cache.type, slot * cache.key_dim + col, value);
}

__global__ void round_query_elements(const __grid_constant__ IndexBatch batch) {
  await_inputs();
  const Rows& queries = batch.op.queries;
  const int cols = batch.op.plan.heads * batch.op.cache.key_dim;
  const int64_t row = thread_id() / cols;
  const int64_t at = (batch.first_row + row) * queries.cols + thread_id() % cols;
  const float rounded = in_nvfp4(row < batch.rows ? element_at(queries.data, queries.type, at) : 0);
  if (row < batch.rows) store(batch.queries, batch.type, thread_id(), rounded);
}

__global__ void summarise_elements(const __grid_constant__ IndexBatch batch) {
  await_inputs();
  const Index& op = batch.op;
  const Span& span = op.spans.data[batch.first_span + blockIdx.y];
  const int length = span.first_position + min(span.rows, batch.first_row + batch.rows - span.first_row);
  if (length <= op.plan.pool_tokens()) return;
  const int dim = op.cache.key_dim;
  const int group = thread_id() / dim;
  const bool whole = group < length / op.plan.group;
  float sum = 0;
  if (whole) {
#pragma unroll 8
    for (int i = 0; i < op.plan.group; ++i) {
      const int64_t slot = span.growing_slots[group * op.plan.group + i];
      sum += element_at(op.unrounded.keys, op.unrounded.type, slot * dim + thread_id() % dim);
    }
  }
  const float rounded = in_nvfp4(__fdiv_rn(sum, op.plan.group));
  if (whole)
    store(batch.summaries, batch.type, int64_t{blockIdx.y} * batch.most_groups * dim + thread_id(), rounded);
}

}  // namespace

void round_entries(Context& context, const RoundEntries& op) {
  const int64_t cols = op.cache.heads * (op.cache.key_dim + op.cache.value_dim);
  launch(context, round_entry_elements, grid_for(op.count * cols), op);
}

void round_queries(const Context& context, const IndexBatch& batch) {
  launch(context, round_query_elements,
         grid_for(int64_t{batch.rows} * batch.op.plan.heads * batch.op.cache.key_dim), batch);
}

void summarise_groups(const Context& context, const IndexBatch& batch) {
  Grid grid = grid_for(int64_t{batch.most_groups} * batch.op.cache.key_dim);
  grid.blocks.y = batch.spans;
  launch(context, summarise_elements, grid, batch);
}

}  // namespace hysparse::cuda
