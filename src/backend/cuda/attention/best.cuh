// A block of threads finds the highest scores exactly, by their bits from the top down.
#pragma once

#include "backend/cuda/lanes.cuh"

namespace hysparse::cuda::attention {

constexpr int kChoosingThreads = 1024;
// Scores are shortlisted first if they are more than this, and at most one in this many is wanted.
constexpr int kMostWithoutShortlist = 8192;
constexpr int kShortlistedShare = 12;

namespace best_scores {

constexpr int kBins = 2 * kChoosingThreads;

// Orders as the score does, and is never 0.
__device__ inline uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0F);
  return max(bits ^ (static_cast<int32_t>(bits) >> 31 | 0x80000000), 1U);
}

// Calls visit(index, key) for this thread's share of the scores. Shares follow each other in the threads'
// order.
template <typename Visit>
__device__ void each_key(const float* scores, int count, Visit visit) {
  const int share = round_up(ceil_div(count, kChoosingThreads), 4);
  const int end = min(count, static_cast<int>(threadIdx.x + 1) * share);
#pragma unroll 1
  for (int index = threadIdx.x * share; index < end; index += 4) {
    const float4 quad = *reinterpret_cast<const float4*>(scores + index);
    const float four[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (index + i < end) visit(index + i, key_of(four[i]));
  }
}

// The sum over earlier threads. A barrier must pass before `warp_sums` is used again.
__device__ inline int sum_before(int value, int* warp_sums) {
  const int in_warp = running_sum(value);
  if (lane_id() == 31) warp_sums[threadIdx.x / 32] = in_warp;
  __syncthreads();
  return __reduce_add_sync(kAllLanes, lane_id() < threadIdx.x / 32 ? warp_sums[lane_id()] : 0) + in_warp -
         value;
}

// Everything above `key` is taken, and the first `ties` that equal it.
struct Threshold {
  uint32_t key;
  int ties;
};

__device__ inline Threshold find_threshold(const float* scores, int count, int wanted) {
  __shared__ int bins[kBins];
  __shared__ int warp_sums[32];
  __shared__ Threshold found;
  __shared__ bool settled;
  Threshold threshold{0, wanted};
  uint32_t known = 0;
  const int high_bin = kBins - 1 - 2 * threadIdx.x;
  bins[high_bin] = bins[high_bin - 1] = 0;
  __syncthreads();
#pragma unroll 1
  for (int pass = 0; pass < 3; ++pass) {
    const int shift = max(21 - 11 * pass, 0);
    each_key(scores, count, [&](int, uint32_t key) {
      if ((key & known) == threshold.key) atomicAdd(&bins[(key >> shift) % kBins], 1);
    });
    __syncthreads();
    const int counts[2] = {bins[high_bin], bins[high_bin - 1]};
    bins[high_bin] = bins[high_bin - 1] = 0;
    int above = sum_before(counts[0] + counts[1], warp_sums);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (above < threshold.ties && threshold.ties <= above + counts[i]) {
        found = {threshold.key | static_cast<uint32_t>(high_bin - i) << shift, threshold.ties - above};
        settled = threshold.ties == above + counts[i];
      }
      above += counts[i];
    }
    __syncthreads();
    threshold = found;
    if (settled) return {max(threshold.key, 1U) - 1, 0};  // the whole bin is taken
    known = ~0U << shift;
  }
  return threshold;
}

}  // namespace best_scores

// Lists, in ascending order, the indices of the `wanted` best scores, the earlier on a tie. There are at
// least that many, in an array aligned and padded to 16 bytes. One block runs this once, from a cold
// instruction cache, so short code beats unrolled code.
__device__ __noinline__ inline void choose_directly(const float* scores, int count, int wanted,
                                                    int32_t* chosen) {
  using namespace best_scores;
  __shared__ int warp_sums[2][32];
  const Threshold threshold = find_threshold(scores, count, wanted);
  int better = 0;
  int equal = 0;
  each_key(scores, count, [&](int, uint32_t key) {
    better += key > threshold.key;
    equal += key == threshold.key;
  });
  better = sum_before(better, warp_sums[0]);
  if (threshold.ties > 0) equal = sum_before(equal, warp_sums[1]);
  each_key(scores, count, [&](int index, uint32_t key) {
    if (key > threshold.key || (key == threshold.key && equal < threshold.ties))
      chosen[better + min(equal, threshold.ties)] = index;
    better += key > threshold.key;
    equal += key == threshold.key;
  });
  __syncthreads();
}

// The same, but sooner if few are wanted: the best scores lie in the runs that have the best maxima.
// `shortlist` has room for half of the scores.
__device__ inline void choose_best(const float* scores, int count, int wanted, int32_t* chosen,
                                   float* shortlist) {
  if (count / kShortlistedShare < wanted || count <= kMostWithoutShortlist)
    return choose_directly(scores, count, wanted, chosen);
  constexpr int kRun = 4;
  const int runs = ceil_div(count, kRun);
  const auto quad_at = [&](int index) {
    if (index >= count) return float4{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    const float4 quad = *reinterpret_cast<const float4*>(scores + index);
    const auto or_least = [&](int i, float score) { return index + i < count ? score : -INFINITY; };
    return float4{quad.x, or_least(1, quad.y), or_least(2, quad.z), or_least(3, quad.w)};
  };
  const auto highest = [](float4 quad) { return fmaxf(fmaxf(quad.x, quad.y), fmaxf(quad.z, quad.w)); };
#pragma unroll 4
  for (int i = threadIdx.x; i < runs; i += kChoosingThreads) shortlist[i] = highest(quad_at(i * kRun));
  __syncthreads();
  int32_t* best_runs = reinterpret_cast<int32_t*>(shortlist + max(runs, wanted * kRun));
  choose_directly(shortlist, runs, wanted, best_runs);

#pragma unroll 1
  for (int i = threadIdx.x * 4; i < wanted * kRun; i += kChoosingThreads * 4)
    *reinterpret_cast<float4*>(shortlist + i) = quad_at(best_runs[i / kRun] * kRun + i % kRun);
  const int kept = (wanted - 1) * kRun + min(kRun, count - best_runs[wanted - 1] * kRun);
  __syncthreads();
  choose_directly(shortlist, kept, wanted, chosen);
#pragma unroll 1
  for (int i = threadIdx.x; i < wanted; i += kChoosingThreads)
    chosen[i] = best_runs[chosen[i] / kRun] * kRun + chosen[i] % kRun;
  __syncthreads();
}

}  // namespace hysparse::cuda::attention
