// An index's two rounds: the best groups by their summaries, and the best tokens in those.
#include <algorithm>

#include "backend/cuda/attention/best.cuh"
#include "backend/cuda/elements.cuh"
#include "backend/cuda/indexer/indexer.h"
#include "backend/cuda/mma.cuh"

namespace hysparse::cuda {
namespace {

using attention::choose_directly;
using attention::kChoosingThreads;

constexpr int kMatchThreads = 256;
constexpr int kTensorDim = 128;
constexpr int kTensorHeads = 16;

// What one row of a batch chooses from.
struct Choice {
  const IndexPlan& plan;
  const int32_t* slots;
  int32_t* pool;  // null if the row sees no more than a pool
  int span;       // of the batch
  int length;
  int first = 0;  // the candidates are [first, end) of the pool's tokens
  int end = 0;

  __device__ Choice(const IndexBatch& batch, int row) : plan(batch.op.plan), span(0) {
    row += batch.first_row;
    const Span* spans = batch.op.spans.data + batch.first_span;
    for (int after = batch.spans; span + 1 < after;) {
      const int middle = (span + after) / 2;
      (spans[middle].first_row <= row ? span : after) = middle;
    }
    slots = spans[span].growing_slots;
    length = spans[span].first_position + row - spans[span].first_row + 1;
    pool = length > plan.pool_tokens() ? batch.op.pool + int64_t{row} * plan.pool_groups : nullptr;
  }

  // The first and the last positions are taken anyway. They lie near the pool's ends.
  __device__ void find_candidates() {
    if (length <= plan.capacity()) return;
    first = plan.leading;
    end = length - plan.recent;
    if (pool == nullptr) return;
    int low = 0;
    int high = plan.pool_groups;
    while (low < high - 1 && (pool[low] + 1) * plan.group <= first) ++low;
    while (high - 1 > low && pool[high - 1] * plan.group >= end) --high;
    const auto within = [&](int index, int position) {
      return index * plan.group + max(0, min(position - pool[index] * plan.group, plan.group));
    };
    first = within(low, first);
    end = max(first, within(high - 1, end));
  }

  __device__ int32_t slot_of(int candidate) const {
    const uint32_t at = first + candidate;
    return slots[pool != nullptr ? pool[at / plan.group] * plan.group + at % plan.group : at];
  }
};

// A warp takes sixteen keys at a time as the left operand, straight from memory. Each lane loads runs of
// eight dimensions, which only reorders the sum.
template <typename KeyAt>
__device__ void match_on_tensor_cores(const __nv_bfloat16* queries, int heads, int count, KeyAt key_at,
                                      float* scores) {
  constexpr int kRuns = kTensorDim / 32;
  const int member = lane_id() / 4;
  const auto run_of = [](const void* vector, int run) {
    return static_cast<const uint4*>(vector)[4 * run + lane_id() % 4];
  };
  uint4 right[2][kRuns];
#pragma unroll
  for (int i = 0; i < 2 * kRuns; ++i) {
    const int head = i % 2 * 8 + member;
    right[i % 2][i / 2] = head < heads ? run_of(queries + head * kTensorDim, i / 2) : uint4{};
  }
  const int step = 16 * gridDim.y * warp_count();
  int first = 16 * (blockIdx.y * warp_count() + warp_id());
  if (first >= count) return;
  const void* keys[2] = {key_at(min(first + member, count - 1)), key_at(min(first + 8 + member, count - 1))};
  for (; first < count; first += step) {
    uint4 left[2][kRuns];
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) left[i / kRuns][i % kRuns] = run_of(keys[i / kRuns], i % kRuns);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      keys[half] = key_at(min(first + step + 8 * half + member, count - 1));
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const uint4 upper = left[0][i / 2];
      const uint4 lower = left[1][i / 2];
      const uint4 query = right[i % 2][i / 2];
      const uint32_t of_keys[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
      const uint32_t of_queries[] = {query.x, query.y, query.z, query.w};
      attention::multiply_add(sums[i % 2], of_keys, of_queries);
      attention::multiply_add(sums[i % 2], of_keys + 4, of_queries + 2);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float score = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) score += fmaxf(sums[i / 2][2 * half + i % 2], 0);
      score = sum_over_lanes<4>(score);
      const int key = first + 8 * half + member;
      if (lane_id() % 4 == 0 && key < count) scores[key] = score;
    }
  }
}

template <bool kGroups, bool kTensorCores>
__global__ void __launch_bounds__(kMatchThreads) match_keys(const __grid_constant__ IndexBatch batch) {
  await_inputs();
  const CacheView& cache = batch.op.cache;
  const int dim = cache.key_dim;
  Choice choice(batch, blockIdx.x);
  if (kGroups && choice.pool == nullptr) return;
  if (!kGroups) choice.find_candidates();
  const int heads = choice.plan.heads;
  const int count = kGroups ? choice.length / choice.plan.group : choice.end - choice.first;
  const DType type = kTensorCores ? DType::bf16 : kGroups ? batch.type : cache.type;
  const auto key_at = [&](int index) -> const void* {
    const int64_t entry = kGroups ? int64_t{choice.span} * batch.most_groups + index
                                  : int64_t{choice.slot_of(index)} * cache.heads;
    return static_cast<const std::byte*>(kGroups ? batch.summaries : cache.keys) +
           entry * bytes_of(type, dim);
  };
  const int64_t queries = int64_t{blockIdx.x} * heads * dim;
  float* scores = batch.scores + int64_t{blockIdx.x} * batch.stride;
  if constexpr (kTensorCores) {
    match_on_tensor_cores(static_cast<const __nv_bfloat16*>(batch.queries) + queries, heads, count, key_at,
                          scores);
  } else {
    for (int index = blockIdx.y * warp_count() + warp_id(); index < count;
         index += gridDim.y * warp_count()) {
      const void* key = key_at(index);
      float score = 0;
      for (int head = 0; head < heads; ++head) {
        float sum = 0;
        for (int d = lane_id(); d < dim; d += 32)
          sum += element_at(batch.queries, batch.type, queries + head * dim + d) * element_at(key, type, d);
        score += fmaxf(sum_over_lanes<32>(sum), 0);
      }
      if (lane_id() == 0) scores[index] = score;
    }
  }
}

__global__ void __launch_bounds__(kChoosingThreads) choose_groups(const __grid_constant__ IndexBatch batch) {
  await_inputs();
  const Choice choice(batch, blockIdx.x);
  if (choice.pool == nullptr) return;
  float* scores = batch.scores + int64_t{blockIdx.x} * batch.stride;
  const int groups = ceil_div(choice.length, choice.plan.group);
  if (threadIdx.x == 0 && choice.length % choice.plan.group != 0) scores[groups - 1] = 0;
  __syncthreads();
  choose_directly(scores, groups, choice.plan.pool_groups, choice.pool);
}

// Slots are listed in the order of their positions, so that sparse reads find runs of them.
__global__ void __launch_bounds__(kChoosingThreads)
    choose_from_pool(const __grid_constant__ IndexBatch batch) {
  await_inputs();
  Choice choice(batch, blockIdx.x);
  choice.find_candidates();
  const IndexPlan& plan = choice.plan;
  const int candidates = choice.end - choice.first;
  const int taken = min(candidates, plan.tokens);
  int32_t* best = batch.best + int64_t{blockIdx.x} * plan.tokens;
  if (taken < candidates)
    choose_directly(batch.scores + int64_t{blockIdx.x} * batch.stride, candidates, taken, best);
  const int count = choice.length <= plan.capacity() ? choice.length : plan.leading + taken + plan.recent;
  const SelectionView& output = batch.op.output;
  const int64_t list = int64_t{batch.first_row + static_cast<int>(blockIdx.x)} * batch.op.cache.heads;
  for (int i = threadIdx.x; i < count; i += kChoosingThreads) {
    const int rank = i - plan.leading;
    output.slots[list * output.capacity + i] = rank < 0 ? choice.slots[i]
                                               : rank >= taken
                                                   ? choice.slots[choice.length - count + i]
                                                   : choice.slot_of(taken < candidates ? best[rank] : rank);
  }
  if (threadIdx.x == 0) output.counts[list] = count;
}

template <bool kGroups>
void launch_match(const Context& context, const IndexBatch& batch, int most_keys) {
  const Index& op = batch.op;
  const bool tensor_cores = batch.type == DType::bf16 && (kGroups || op.cache.type == DType::bf16) &&
                            op.cache.key_dim == kTensorDim && op.plan.heads <= kTensorHeads;
  const int parts =
      std::min(ceil_div(most_keys, kMatchThreads / 2), ceil_div(16 * context.sm_count, batch.rows));
  launch(context, tensor_cores ? match_keys<kGroups, true> : match_keys<kGroups, false>,
         {dim3(batch.rows, parts), kMatchThreads}, batch);
}

}  // namespace

void fill_pools(const Context& context, const IndexBatch& batch) {
  launch_match<true>(context, batch, batch.most_groups);
  launch(context, choose_groups, {dim3(batch.rows), kChoosingThreads}, batch);
}

void select_from_pools(const Context& context, const IndexBatch& batch) {
  const int bound = batch.op.spans.context_bound;
  if (bound > batch.op.plan.capacity())
    launch_match<false>(context, batch, std::min(bound, batch.op.plan.pool_tokens()));
  launch(context, choose_from_pool, {dim3(batch.rows), kChoosingThreads}, batch);
}

}  // namespace hysparse::cuda
