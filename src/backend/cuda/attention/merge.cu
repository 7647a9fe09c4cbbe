// Joins the results of a row's splits, each weighted by its share of the softmax.
#include "backend/cuda/attention/output.cuh"
#include "backend/cuda/launch.cuh"

namespace hysparse::cuda::attention {
namespace {

constexpr int kMergeWarps = 4;
constexpr int kBatch = 9;  // loads in flight in each lane

// The splits' mean entropy, plus that of the choice between them. A whole warp calls this.
__device__ void merge_entropies(const Problem& p, int64_t head, float normalizer) {
  float bits = 0;
  for (int64_t i = head * p.splits + lane_id(); i < (head + 1) * p.splits; i += 32) {
    const float log_share = p.partial_normalizers[i] - normalizer;
    if (p.partial_normalizers[i] != -INFINITY)
      bits += fast_exp2(log_share) * (p.partial_entropies[i] - log_share);
  }
  bits = sum_over_lanes<32>(bits);
  float& entropy = p.entropies[int64_t{p.first_row} * p.heads + head];
  if (lane_id() == 0) entropy = bits / entropy;
}

// A warp takes four dimensions of one head for each of kDimLanes. Its other lanes take other splits.
template <int kDimLanes>
__global__ void merge_kernel(const Problem p) {
  constexpr int kSplitLanes = 32 / kDimLanes;
  await_inputs();
  const int64_t head = blockIdx.x;
  const int d = ((blockIdx.y * kMergeWarps + threadIdx.x / 32) * kDimLanes + lane_id() % kDimLanes) * 4;
  const int split_lane = lane_id() / kDimLanes;
  const float* normalizers = p.partial_normalizers + head * p.splits;
  const float* outputs = p.partial_outputs + head * p.splits * p.partial_stride + d;
  float maximum = kNoMaximum;
  float sums[5] = {};  // of four dimensions, and of the weights
#pragma unroll 1
  for (int first = split_lane; first < p.splits; first += kSplitLanes * kBatch) {
    float logs[kBatch];
    float4 parts[kBatch] = {};
    float raised = maximum;
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      logs[i] = first + kSplitLanes * i < p.splits ? normalizers[first + kSplitLanes * i] : -INFINITY;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (logs[i] != -INFINITY && d < p.partial_stride)
        parts[i] = *reinterpret_cast<const float4*>(outputs + (first + kSplitLanes * i) * p.partial_stride);
      raised = fmaxf(raised, logs[i]);
    }
#pragma unroll
    for (float& sum : sums) sum *= fast_exp2(maximum - raised);
    maximum = raised;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float terms[5] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w, 1};
#pragma unroll
      for (int j = 0; j < 5; ++j) sums[j] += fast_exp2(logs[i] - maximum) * terms[j];
    }
  }

  const float highest = max_over_lanes<32>(maximum);
  float own = 0;
#pragma unroll
  for (int j = 0; j < 5; ++j) {
    sums[j] *= fast_exp2(maximum - highest);
#pragma unroll
    for (int step = kDimLanes; step < 32; step *= 2) sums[j] += __shfl_xor_sync(kAllLanes, sums[j], step);
    if (j == split_lane) own = sums[j];
  }
  const float total = sums[4];
  if (split_lane < 4 && d + split_lane < p.cache.value_dim)
    store_output(p, int64_t{p.first_row} * p.heads + head, d + split_lane, total == 0 ? 0 : own / total);
  if (p.normalizers != nullptr && d + split_lane == 0)
    p.normalizers[head] = p.squared ? 0 : highest + log2f(total);
  if (p.entropies != nullptr && blockIdx.y == 0 && threadIdx.x < 32)
    merge_entropies(p, head, highest + log2f(total));
}

template <int kDimLanes>
void launch_with(const Context& context, const Problem& p) {
  const dim3 blocks((p.end_row - p.first_row) * p.heads,
                    ceil_div(p.cache.value_dim, kMergeWarps * kDimLanes * 4));
  launch(context, merge_kernel<kDimLanes>, {blocks, kMergeWarps * 32}, p);
}

}  // namespace

void launch_merge(const Context& context, const Problem& problem) {
  (problem.splits <= 4 * kBatch ? launch_with<8> : launch_with<2>)(context, problem);
}

}  // namespace hysparse::cuda::attention
