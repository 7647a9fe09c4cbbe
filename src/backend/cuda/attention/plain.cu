// Attention and token scores without tensor cores, for f32 and for any head size.
#include <algorithm>

#include "backend/cuda/attention/candidates.cuh"
#include "backend/cuda/attention/output.cuh"
#include "backend/cuda/attention/work.cuh"
#include "backend/cuda/launch.cuh"

namespace hysparse::cuda::attention {
namespace {

constexpr int kPlainWarps = 4;

__device__ float score_of(const Problem& p, int row, int head, int64_t entry) {
  const int dim = p.cache.key_dim;
  const int64_t query = (int64_t{row} * p.heads + head) * dim;
  float sum = 0;
  for (int d = 0; d < dim; ++d)
    sum += element_at(p.queries, p.type, query + d) * element_at(p.cache.keys, p.cache.type, entry * dim + d);
  return sum * p.scale;
}

// A warp takes one head of one row. Each lane scores a key, and then sums some dimensions of the values.
__global__ void plain_kernel(const Problem p) {
  extern __shared__ float all_sums[];
  await_inputs();
  const int item = blockIdx.x * kPlainWarps + threadIdx.x / 32;
  if (item >= p.items) return;
  const Work work = locate<kPlainTile.rows, kPlainTile.keys>(p, item);
  const Pair pair = pair_at(p, work, 0);
  const int dim = p.cache.value_dim;
  float* sums = all_sums + threadIdx.x / 32 * dim;
  for (int d = lane_id(); d < dim; d += 32) sums[d] = 0;

  float maximum = kNoMaximum;
  float total = 0;
  float moment = 0;
  for (int first = work.first_key; first < work.end_key; first += 32) {
    const int keys = min(32, work.end_key - first);
    const int own_key = first + min(lane_id(), keys - 1);
    const int slot = *slot_address(p, work, own_key);
    const int64_t entry = p.cache.head_pages != nullptr ? entry_in_head_pages(p, work, own_key, slot)
                                                        : p.cache.entry(slot, work.kv_head);
    const float score = lane_id() < keys ? score_of(p, pair.row, pair.head, entry) : -INFINITY;
    const float best = max_over_lanes<32>(score);
    if (p.maxima != nullptr && lane_id() == 0) {
      const int64_t unit = int64_t{pair.row - p.first_row} * p.cache.heads + work.kv_head;
      p.maxima[(unit * p.strips + first / kStripKeys) * p.group + pair.member] = best;
    }
    const float raised = fmaxf(maximum, p.squared ? 0 : best);
    const float decay = exp2f(maximum - raised);
    const float weight = p.squared ? squared_weight(score, raised) : exp2f(score - raised);
    moment = shift_moment(moment, total, maximum - raised) +
             sum_over_lanes<32>(add_moment(0, weight, score - raised));
    maximum = raised;
    total = total * decay + sum_over_lanes<32>(weight);
    for (int d = lane_id(); d < round_up(dim, 32); d += 32) {
      float sum = 0;
      for (int key = 0; key < keys; ++key) {
        const int64_t index = __shfl_sync(kAllLanes, entry, key) * dim + min(d, dim - 1);
        sum += __shfl_sync(kAllLanes, weight, key) * element_at(p.cache.values, p.cache.type, index);
      }
      if (d < dim) sums[d] = sums[d] * decay + sum;
    }
  }

  const float sink = sink_of(p, work, pair);
  if (p.entropies != nullptr && lane_id() == 0) store_entropy(p, work, pair, sink, maximum, total, moment);
  const float factor = close_softmax(sink, maximum, total);
  if (lane_id() == 0) store_normalizer(p, work, pair, maximum, total);
  for (int d = lane_id(); d < dim; d += 32) {
    const float value = sums[d] * factor;
    if (p.splits > 1) {
      partial_output(p, work, pair)[d] = value;
    } else {
      store_output(p, int64_t{pair.row} * p.heads + pair.head, d, value);
    }
  }
}

__global__ void plain_scores_kernel(const Problem p, const Selecting s) {
  await_inputs();
  const Candidates candidates(p, s, blockIdx.x);
  const float* normalizers = p.normalizers + int64_t{blockIdx.x} * p.group;
  for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < candidates.scored; i += gridDim.y * blockDim.x) {
    const int64_t entry = p.cache.entry(candidates.slot_of_scored(i), candidates.kv_head);
    float best = -INFINITY;
    for (int member = 0; member < p.group; ++member) {
      const int head = candidates.kv_head * p.group + member;
      best = fmaxf(best, score_of(p, candidates.row, head, entry) - normalizers[member]);
    }
    s.token_scores[int64_t{blockIdx.x} * s.scored_bound + i] = best;
  }
}

}  // namespace

void launch_plain(const Context& context, const Problem& problem) {
  const int shared_bytes = kPlainWarps * problem.cache.value_dim * sizeof(float);
  launch(context, plain_kernel, {dim3(ceil_div(problem.items, kPlainWarps)), kPlainWarps * 32, shared_bytes},
         problem);
}

void launch_plain_scores(const Context& context, const Problem& problem, const Selecting& selecting) {
  constexpr int kThreads = 128;
  const int parts = std::min(ceil_div(selecting.scored_bound, kThreads), 1024);
  launch(context, plain_scores_kernel, {dim3(units_of(problem), parts), kThreads}, problem, selecting);
}

}  // namespace hysparse::cuda::attention
