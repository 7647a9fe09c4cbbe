// Selection's two rounds: the best segments from attention's maxima, then the best blocks within them.
#include <algorithm>

#include "backend/cuda/attention/best.cuh"
#include "backend/cuda/attention/candidates.cuh"
#include "backend/cuda/launch.cuh"

namespace hysparse::cuda::attention {
namespace {

constexpr int kScoringThreads = 256;
constexpr int kSegmentLanes = 8;
constexpr int kBlockSegments = kScoringThreads / kSegmentLanes;

__global__ void score_segments_kernel(const Problem p, const Selecting s) {
  await_inputs();
  const int64_t unit = blockIdx.x;
  const Candidates candidates(p, s, unit);
  if (candidates.best_segments == nullptr) return;
  const int count = candidates.whole_segments;
  const int strips = s.segment / kStripKeys;
  for (int first = blockIdx.y * kBlockSegments; first < count; first += gridDim.y * kBlockSegments) {
    const int segment = min(first + threadIdx.x / kSegmentLanes, count - 1);
    const float* maxima = p.maxima + (unit * p.strips + segment * strips) * p.group;
    float best = segment == 0 && s.budget.leading > 0 ? INFINITY : -INFINITY;
#pragma unroll 1
    for (int strip = 0; strip < strips; ++strip, maxima += p.group) {
#pragma unroll 8
      for (int member = threadIdx.x % kSegmentLanes; member < p.group; member += kSegmentLanes)
        best = fmaxf(best, maxima[member] - p.normalizers[unit * p.group + member]);
    }
    best = max_over_lanes<kSegmentLanes>(best);
    if (threadIdx.x % kSegmentLanes == 0) s.segment_scores[unit * p.strips + segment] = best;
  }
}

// As choose_best, but with kBlockTie if the scores are those of blocks of several tokens.
__device__ void choose(const Selecting& s, int64_t unit, float* scores, int count, int wanted,
                       int32_t* chosen) {
  __shared__ float least[32];
#pragma unroll 1
  for (bool again = s.plan.block > 1;; again = false) {
    choose_best(scores, count, wanted, chosen, s.shortlist + unit * s.shortlist_bound);
    if (!again) return;
    float last = INFINITY;
    for (int i = threadIdx.x; i < wanted; i += kChoosingThreads) last = fminf(last, scores[chosen[i]]);
    last = -max_over_lanes<32>(-last);
    if (lane_id() == 0) least[threadIdx.x / 32] = last;
    __syncthreads();
    last = -max_over_lanes<32>(-least[lane_id()]);
    bool changed = false;
    for (int i = threadIdx.x; i < count; i += kChoosingThreads) {
      if (scores[i] == last || !(fabsf(scores[i] - last) <= kBlockTie * kLog2e)) continue;
      scores[i] = last;
      changed = true;
    }
    if (!__syncthreads_or(changed)) return;
  }
}

__global__ __launch_bounds__(kChoosingThreads) void choose_segments_kernel(const Problem p,
                                                                           const Selecting s) {
  await_inputs();
  const int64_t unit = blockIdx.x;
  const Candidates candidates(p, s, unit);
  if (candidates.best_segments == nullptr || candidates.blocks == 0) return;
  choose(s, unit, s.segment_scores + unit * p.strips, candidates.whole_segments, candidates.blocks,
         s.best_segments + unit * s.blocks);
}

__device__ void score_blocks(const float* token_scores, int tokens, int block, float* block_scores) {
  for (int first = threadIdx.x * block; first < tokens; first += kChoosingThreads * block) {
    float best = -INFINITY;
#pragma unroll 4
    for (int i = first; i < min(tokens, first + block); ++i) best = fmaxf(best, token_scores[i]);
    block_scores[first / block] = best;
  }
  __syncthreads();
}

// Slots are listed in the order of their positions, so that sparse reads find runs of them.
__global__ __launch_bounds__(kChoosingThreads) void choose_tokens_kernel(const Problem p, const Selecting s) {
  await_inputs();
  const int64_t unit = blockIdx.x;
  const Candidates candidates(p, s, unit);
  const int64_t index = int64_t{candidates.row} * p.cache.heads + candidates.kv_head;
  int32_t* slots = s.output.slots + index * s.output.capacity;
  const int block = s.plan.block;
  const int blocks = ceil_div(candidates.scored, block);
  const int wanted = candidates.blocks;
  int taken = wanted == 0 ? 0 : candidates.scored;
  int32_t* best = s.best_blocks + unit * s.best_bound;
  const bool choosing = wanted > 0 && blocks > wanted;
  if (choosing) {
    float* scores = s.token_scores + unit * s.scored_bound;
    if (threadIdx.x < min(s.budget.leading, candidates.scored)) scores[threadIdx.x] = INFINITY;
    __syncthreads();
    if (block > 1) {
      score_blocks(scores, candidates.scored, block, s.block_scores + unit * s.block_bound);
      scores = s.block_scores + unit * s.block_bound;
    }
    choose(s, unit, scores, blocks, wanted, best);
    taken = (wanted - 1) * block + min(block, candidates.scored - best[wanted - 1] * block);
  }
  const int count = taken + candidates.position + 1 - candidates.count;
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kChoosingThreads) {
    slots[i] = i >= taken ? candidates.slots[candidates.count + i - taken]
                          : candidates.slot_of_scored(choosing ? best[i / block] * block + i % block : i);
  }
  if (threadIdx.x == 0) s.output.counts[index] = count;
}

}  // namespace

void launch_segment_choice(const Context& context, const Problem& problem, const Selecting& selecting) {
  const int units = units_of(problem);
  const int parts =
      std::min(ceil_div(problem.strips, kBlockSegments), ceil_div(16 * context.sm_count, units));
  launch(context, score_segments_kernel, {dim3(units, parts), kScoringThreads}, problem, selecting);
  launch(context, choose_segments_kernel, {dim3(units), kChoosingThreads}, problem, selecting);
}

void launch_token_choice(const Context& context, const Problem& problem, const Selecting& selecting) {
  launch(context, choose_tokens_kernel, {dim3(units_of(problem)), kChoosingThreads}, problem, selecting);
}

}  // namespace hysparse::cuda::attention
