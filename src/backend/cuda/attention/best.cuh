// A block of threads finds the highest scores exactly, by their bits from the top down.
#pragma once

#include "backend/cuda/attention/lanes.cuh"

namespace hysparse::cuda::attention {

constexpr int kChoosingThreads = 1024;
// Scores are sieved first if they are more than this, and at most one in this many is wanted.
constexpr int kMostUnsieved = 8192;
constexpr int kSievedShare = 12;

namespace best_scores {

constexpr int kBins = 2 * kChoosingThreads;
constexpr int kBatch = 4;  // loads in flight in each thread

// Orders as the score does. No score maps to 0 but one NaN, which becomes 1.
__device__ inline uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0F);
  return max(bits ^ (static_cast<int32_t>(bits) >> 31 | 0x80000000), 1U);
}

// A warp's stretch of the scores, 128 at a time, four to a lane.
struct Reader {
  const float* scores;
  int first;
  int end;

  __device__ Reader(const float* all, int count) : scores(all) {
    const int share = round_up(ceil_div(count, kChoosingThreads / 32), 128);
    first = threadIdx.x / 32 * share;
    end = min(count, first + share);
  }

  // The whole warp calls visit(index, four keys) together. Keys past the end are 0.
  template <typename Visit>
  __device__ void each(Visit visit) const {
    for (int base = first; base < end; base += 128 * kBatch) {
      float4 loaded[kBatch] = {};
      const int own = base + lane_id() * 4;
#pragma unroll
      for (int b = 0; b < kBatch; ++b)
        if (own + 128 * b < end) loaded[b] = *reinterpret_cast<const float4*>(scores + own + 128 * b);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (base + 128 * b >= end) break;
        const int index = own + 128 * b;
        const auto key = [&](int i, float score) { return index + i < end ? key_of(score) : 0; };
        const uint32_t keys[4] = {key(0, loaded[b].x), key(1, loaded[b].y), key(2, loaded[b].z),
                                  key(3, loaded[b].w)};
        visit(index, keys);
      }
    }
  }
};

// The sum of the values of earlier warps. Lane 31 supplies its warp's.
__device__ inline int earlier_warps(int value) {
  __shared__ int values[32];
  __syncthreads();
  if (lane_id() == 31) values[threadIdx.x / 32] = value;
  __syncthreads();
  return sum_over_lanes<32>(lane_id() < threadIdx.x / 32 ? values[lane_id()] : 0);
}

// Everything above `key` is taken, and the first `ties` that equal it.
struct Threshold {
  uint32_t key;
  int ties;
};

__device__ inline Threshold find_threshold(const Reader& reader, int wanted) {
  __shared__ int bins[kBins];
  __shared__ Threshold found;
  __shared__ bool settled;
  Threshold threshold{0, wanted};
  uint32_t known = 0;
  for (int pass = 0; pass < 3; ++pass) {
    const int shift = max(21 - 11 * pass, 0);
    const int high_bin = kBins - 1 - 2 * threadIdx.x;
    bins[high_bin] = bins[high_bin - 1] = 0;
    __syncthreads();
    reader.each([&](int, const uint32_t(&keys)[4]) {
#pragma unroll
      for (const uint32_t key : keys)
        if (key != 0 && (key & known) == threshold.key) atomicAdd(&bins[(key >> shift) % kBins], 1);
    });
    __syncthreads();
    const int counts[2] = {bins[high_bin], bins[high_bin - 1]};
    const int in_warp = running_sum(counts[0] + counts[1]);
    int above = earlier_warps(in_warp) + in_warp - counts[0] - counts[1];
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
// least that many, in an array aligned and padded to 16 bytes.
__device__ __noinline__ inline void choose_directly(const float* scores, int count, int wanted,
                                                    int32_t* chosen) {
  using namespace best_scores;
  const Reader reader(scores, count);
  const Threshold threshold = find_threshold(reader, wanted);
  int better = 0;
  int equal = 0;
  reader.each([&](int, const uint32_t(&keys)[4]) {
#pragma unroll
    for (const uint32_t key : keys) {
      better += key > threshold.key;
      equal += key == threshold.key;
    }
  });
  better = earlier_warps(__reduce_add_sync(kAllLanes, better));
  equal = earlier_warps(__reduce_add_sync(kAllLanes, equal));

  reader.each([&](int index, const uint32_t(&keys)[4]) {
    int both = 0;  // the two counts, in the halves of a word
#pragma unroll
    for (const uint32_t key : keys) both += key > threshold.key ? 1 : key == threshold.key ? 1 << 16 : 0;
    const int through = running_sum(both);
    int own_better = better + ((through - both) & 0xffff);
    int own_equal = equal + ((through - both) >> 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (keys[i] > threshold.key || (keys[i] == threshold.key && own_equal < threshold.ties))
        chosen[own_better + min(own_equal, threshold.ties)] = index + i;
      own_better += keys[i] > threshold.key;
      own_equal += keys[i] == threshold.key;
    }
    const int all = __shfl_sync(kAllLanes, through, 31);
    better += all & 0xffff;
    equal += all >> 16;
  });
  __syncthreads();
}

// The same, but sooner if few are wanted: the best scores lie in the runs that have the best maxima.
// `sieve` has room for half of the scores.
__device__ inline void choose_best(const float* scores, int count, int wanted, int32_t* chosen,
                                   float* sieve) {
  if (count / kSievedShare < wanted || count <= kMostUnsieved)
    return choose_directly(scores, count, wanted, chosen);
  const int quads = count / (4 * kSievedShare) < wanted ? 1 : 2;  // in a run
  const int run = 4 * quads;
  const int runs = ceil_div(count, run);
  const auto quad_at = [&](int index) {
    if (index >= count) return float4{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    const float4 quad = *reinterpret_cast<const float4*>(scores + index);
    const auto or_least = [&](int i, float score) { return index + i < count ? score : -INFINITY; };
    return float4{quad.x, or_least(1, quad.y), or_least(2, quad.z), or_least(3, quad.w)};
  };
  const auto highest = [](float4 quad) { return fmaxf(fmaxf(quad.x, quad.y), fmaxf(quad.z, quad.w)); };
#pragma unroll 4
  for (int i = threadIdx.x; i < runs; i += kChoosingThreads)
    sieve[i] = fmaxf(highest(quad_at(i * run)), highest(quad_at(i * run + run - 4)));
  __syncthreads();
  int32_t* best_runs = reinterpret_cast<int32_t*>(sieve + max(runs, wanted * run));
  choose_directly(sieve, runs, wanted, best_runs);

  for (int i = threadIdx.x; i < wanted; i += kChoosingThreads) {
    for (int quad = 0; quad < quads; ++quad)
      reinterpret_cast<float4*>(sieve)[i * quads + quad] = quad_at(best_runs[i] * run + quad * 4);
  }
  const int kept = (wanted - 1) * run + min(run, count - best_runs[wanted - 1] * run);
  __syncthreads();
  choose_directly(sieve, kept, wanted, chosen);
  for (int i = threadIdx.x; i < wanted; i += kChoosingThreads)
    chosen[i] = best_runs[chosen[i] / run] * run + chosen[i] % run;
  __syncthreads();
}

}  // namespace hysparse::cuda::attention
