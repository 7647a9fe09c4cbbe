// Joins the results of a row's splits, each weighted by its share of the softmax.
#include "backend/cuda/attention/output.cuh"
#include "backend/cuda/launch.cuh"

namespace hysparse::cuda::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpDims = 32;
constexpr int kBatch = 8;  // loads in flight in each lane

// A warp takes 32 dimensions of one head. Each quarter of it sums every fourth split.
__global__ void merge_kernel(const Problem p, int heads) {
  await_inputs();
  const int64_t head = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (head >= heads) return;
  const float* normalizers = p.partial_normalizers + head * p.splits;
  float maximum = kNoMaximum;
#pragma unroll 4
  for (int split = lane_id(); split < p.splits; split += 32) maximum = fmaxf(maximum, normalizers[split]);
  maximum = max_over_lanes<32>(maximum);

  const int quarter = lane_id() / 8;
  const int d = blockIdx.y * kWarpDims + lane_id() % 8 * 4;
  const float* outputs = p.partial_outputs + head * p.splits * p.partial_stride + d;
  float sums[4] = {};
  float total = 0;
  for (int first = quarter; first < p.splits; first += 4 * kBatch) {
    float weights[kBatch];
    float4 parts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      weights[i] = first + 4 * i < p.splits ? fast_exp2(normalizers[first + 4 * i] - maximum) : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (weights[i] != 0 && d < p.partial_stride)
        parts[i] = *reinterpret_cast<const float4*>(outputs + (first + 4 * i) * p.partial_stride);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      total += weights[i];
      sums[0] += weights[i] * parts[i].x;
      sums[1] += weights[i] * parts[i].y;
      sums[2] += weights[i] * parts[i].z;
      sums[3] += weights[i] * parts[i].w;
    }
  }

  const auto over_quarters = [](float value) {
    value += __shfl_xor_sync(kAllLanes, value, 8);
    return value + __shfl_xor_sync(kAllLanes, value, 16);
  };
  total = over_quarters(total);
  float own = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float sum = over_quarters(sums[i]);
    if (i == quarter) own = sum;
  }
  if (d + quarter < p.cache.value_dim)
    store_output(p, int64_t{p.first_row} * p.heads + head, d + quarter, total == 0 ? 0 : own / total);
  if (p.normalizers != nullptr && d + quarter == 0) p.normalizers[head] = maximum + log2f(total);
}

}  // namespace

void launch_merge(const Context& context, const Problem& problem) {
  const int heads = (problem.end_row - problem.first_row) * problem.heads;
  const dim3 blocks(ceil_div(heads, kWarps), ceil_div(problem.cache.value_dim, kWarpDims));
  launch(context, merge_kernel, {blocks, kWarps * 32}, problem, heads);
}

}  // namespace hysparse::cuda::attention
