// Which neurons stay. A block of threads takes a row, and keeps its scores in shared memory.
#include "backend/cuda/attention/best.cuh"
#include "backend/cuda/neurons/pass.h"
#include "backend/cuda/products/outputs.cuh"
#include "base/fail.h"

namespace hysparse::cuda {
namespace {

using attention::kChoosingThreads;
namespace best_scores = attention::best_scores;

// Returns this thread's share of the sum of the scores' squares.
__device__ float score_groups(const NeuronPass& pass, int group, float* scores) {
  const float* gates = static_cast<const float*>(pass.gates.data) + int64_t{blockIdx.x} * pass.width();
  const auto size = [&](float gate) { return fabsf(gated(pass.activation, gate, 1)); };
  float squares = 0;
  if (pass.width() % 4 != 0) {
    for (int i = threadIdx.x; i < pass.width(); i += kChoosingThreads) {
      scores[i] = size(gates[i]);
      squares += scores[i] * scores[i];
    }
    return squares;
  }
  constexpr int kAtOnce = 4;
  const int quads = pass.width() / 4;
  for (int first = threadIdx.x; first - lane_id() < quads; first += kAtOnce * kChoosingThreads) {
    Floats<4> values[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kChoosingThreads < quads)
        values[i] = load<4>(gates, 4 * (first + i * kChoosingThreads));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int quad = first + i * kChoosingThreads;
      if (quad - lane_id() >= quads) break;
      Floats<4>& sizes = values[i];
#pragma unroll
      for (float& value : sizes.at) value = size(value);
      if (group == 1) {
        squares = dot(sizes, sizes, squares);
        if (quad < quads) store(scores, DType::f32, 4 * quad, sizes);
        continue;
      }
      const float mean = sum_over_lanes<4>(sizes.at[0] + sizes.at[1] + sizes.at[2] + sizes.at[3]) / 16;
      if (quad >= quads || quad % 4 != 0) continue;
      squares += mean * mean;
      scores[quad / 4] = mean;
    }
  }
  return squares;
}

// Keeps the groups that reach `bar`. Returns this thread's share of their number.
__device__ int write_masks(const NeuronPass& pass, int group, const float* scores, float bar) {
  uint32_t* masks = pass.masks + int64_t{blockIdx.x} * pass.mask_words();
  const int groups = pass.width() / group;
  int kept = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i - lane_id() < groups; i += kChoosingThreads) {
    const bool stays = i < groups && !(scores[i] < bar);
    const uint32_t bits = __ballot_sync(kAllLanes, stays);
    kept += stays;
    if (group == 1) {
      if (lane_id() == 0) masks[i / 32] = bits;
    } else if (i < 2 * pass.mask_words()) {
      reinterpret_cast<uint16_t*>(masks)[i] = stays ? 0xffff : 0;
    }
  }
  return kept;
}

// The bar that exactly `wanted` scores reach, once it has lowered those that lose a tie.
__device__ float bar_for(float* scores, int count, int wanted) {
  __shared__ int warp_sums[32];
  if (wanted == 0) return INFINITY;
  const best_scores::Threshold threshold = best_scores::find_threshold(scores, count, wanted);
  if (threshold.ties > 0) {
    int equal = 0;
    best_scores::each_key(scores, count, [&](int, uint32_t key) { equal += key == threshold.key; });
    equal = best_scores::sum_before(equal, warp_sums);
    best_scores::each_key(scores, count, [&](int index, uint32_t key) {
      if (key == threshold.key && equal++ >= threshold.ties) scores[index] = -1;
    });
    __syncthreads();
  }
  // Scores are not negative, so a key is a score's bits with the sign set.
  return __uint_as_float((threshold.key + (threshold.ties == 0)) & 0x7fffffff);
}

template <typename T>
__device__ T sum_over_warps(T value, T* partial) {
  partial[warp_id()] = sum_over_lanes<32>(value);
  __syncthreads();
  return sum_over_lanes<32>(partial[lane_id()]);
}

__global__ void __launch_bounds__(kChoosingThreads)
    choose_groups(const __grid_constant__ NeuronPass pass, const NeuronSkipping rule) {
  extern __shared__ __align__(16) float group_scores[];
  __shared__ float warp_squares[32];
  __shared__ int warp_counts[32];
  await_inputs();
  const int groups = pass.width() / rule.group;
  const float squares = sum_over_warps(score_groups(pass, rule.group, group_scores), warp_squares);
  int skipped = groups;
  if (rule.threshold != kAnyScore) {
    const float bar = rule.threshold * sqrtf(squares / groups);
    skipped -= sum_over_warps(write_masks(pass, rule.group, group_scores, bar), warp_counts);
  }
  if (rule.threshold == kAnyScore || skipped > rule.most) {
    skipped = rule.most;
    write_masks(pass, rule.group, group_scores, bar_for(group_scores, groups, groups - skipped));
  }
  if (rule.skipped != nullptr && threadIdx.x == 0) rule.skipped[blockIdx.x] = skipped;
}

}  // namespace

void choose_neurons(Context& context, const NeuronPass& pass, const NeuronSkipping& rule) {
  constexpr int kOtherSharedBytes = 12 << 10;
  const int most = (context.shared_bytes - kOtherSharedBytes) / 4;
  const int groups = round_up(pass.width() / rule.group, 4);
  if (groups > most) {
    fail(ErrorKind::invalid_argument, "this GPU can choose among at most ", most, " neurons or groups, not ",
         groups, "; use a group_size of 16");
  }
  launch(context, choose_groups, {dim3(pass.input.rows), kChoosingThreads, 4 * groups}, pass, rule);
}

}  // namespace hysparse::cuda
