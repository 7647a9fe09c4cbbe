#include <algorithm>

#include "backend/cuda/elements.cuh"
#include "backend/cuda/experts.h"

namespace hysparse::cuda {
namespace {

// A warp for each row. Shared memory holds its scores, then their ranking keys.
__global__ void choose_for_row(Route op, const float* all_logits) {
  extern __shared__ float scores[];
  const RoutingPlan& plan = op.plan;
  auto* keys = reinterpret_cast<uint32_t*>(scores + plan.experts);
  const int64_t row = blockIdx.x;
  const int lane = lane_id();
  const float* logits = all_logits + row * plan.experts;
#pragma unroll 8
  for (int i = lane; i < plan.experts; i += 32)
    keys[i] = op.bias != nullptr ? __float_as_uint(op.bias[i]) : 0;
  await_inputs();
  float highest = -INFINITY;
#pragma unroll 16
  for (int i = lane; i < plan.experts; i += 32) highest = fmaxf(highest, scores[i] = __ldcg(logits + i));
  const bool softmax = plan.score == RouterScore::softmax;
  float normalizer = 0;
  if (softmax) {
    highest = max_over_lanes<32>(highest);
    for (int i = lane; i < plan.experts; i += 32) normalizer += expf(scores[i] - highest);
    normalizer = sum_over_lanes<32>(normalizer);
  }
#pragma unroll 4
  for (int i = lane; i < plan.experts; i += 32) {
    const float score = softmax ? __fdividef(expf(scores[i] - highest), normalizer) : gate_of(scores[i]);
    // Without a bias the logits rank alike, and cannot tie by saturating. Zero marks an expert as taken.
    keys[i] = max(1U, sortable(op.bias != nullptr ? score + __uint_as_float(keys[i]) : scores[i]));
    scores[i] = score;
  }
  __syncwarp();
  float total = 0;
  float latest = 0;  // of the choices that this lane writes
  float* weights = op.weights + row * plan.chosen;
  for (int choice = 0; choice < plan.chosen; ++choice) {
    uint32_t key = 0;
    int index = 0;
#pragma unroll 16
    for (int i = lane; i < plan.experts; i += 32) {
      if (keys[i] > key) index = i;
      key = max(key, keys[i]);
    }
    const uint32_t best = __reduce_max_sync(kAllLanes, key);
    const int expert = __reduce_min_sync(kAllLanes, key == best ? index : plan.experts);
    if (expert % 32 == lane) keys[expert] = 0;
    total += scores[expert];
    if (choice % 32 != lane) continue;
    op.experts[row * plan.chosen + choice] = expert;
    weights[choice] = latest = scores[expert];
  }
  const float factor = plan.scale / (plan.normalize ? total : 1);
  for (int choice = lane; choice < plan.chosen; choice += 32)
    weights[choice] = (plan.chosen <= 32 ? latest : weights[choice]) * factor;
}

// Gives each choice a place among its expert's. The order varies, but no result depends on it.
__global__ void count_choices(const int32_t* chosen, int choices, int experts, int32_t* counts,
                              int32_t* places) {
  extern __shared__ int32_t local_counts[];
  await_inputs();
  for (int i = threadIdx.x; i < experts; i += blockDim.x) local_counts[i] = 0;
  __syncthreads();
  const bool active = thread_id() < choices;
  const int expert = active ? chosen[thread_id()] : 0;
  const int place = active ? atomicAdd(&local_counts[expert], 1) : 0;
  __syncthreads();
  for (int i = threadIdx.x; i < experts; i += blockDim.x) {
    if (local_counts[i] > 0) local_counts[i] = atomicAdd(&counts[i], local_counts[i]);
  }
  __syncthreads();
  if (active) places[thread_id()] = local_counts[expert] + place;
}

// One warp turns the counts into each expert's first row, and lists the batches.
__global__ void list_batches(int32_t* counts, int experts, int rows_in_batch, Batch* batches) {
  await_inputs();
  int rows_before = 0;
  int batches_before = 0;
  for (int expert = lane_id(); expert - lane_id() < experts; expert += 32) {
    const int rows = expert < experts ? counts[expert] : 0;
    const int count = ceil_div(rows, rows_in_batch);
    const int end_row = rows_before + running_sum(rows);
    const int end_batch = batches_before + running_sum(count);
    if (expert < experts) counts[expert] = end_row - rows;
    for (int i = 0; i < count; ++i) {
      const int first = end_row - rows + i * rows_in_batch;
      batches[end_batch - count + i] = {expert, first, min(rows_in_batch, end_row - first)};
    }
    rows_before = __shfl_sync(kAllLanes, end_row, 31);
    batches_before = __shfl_sync(kAllLanes, end_batch, 31);
  }
  if (lane_id() == 0) counts[experts] = batches_before;
}

__global__ void place_choices(FeedForward op, const int32_t* first_rows, int32_t* places,
                              int32_t* input_rows) {
  await_inputs();
  const int64_t choice = thread_id();
  if (choice >= int64_t{op.input.rows} * op.chosen) return;
  places[choice] += first_rows[op.chosen_experts[choice]];
  input_rows[places[choice]] = choice / op.chosen;
}

template <int kSize>
__global__ void add_results(FeedForward op, const int32_t* places, const void* results) {
  await_inputs();
  const Rows& output = op.output;
  const int64_t row = thread_id() * kSize / output.cols;
  const int col = thread_id() * kSize % output.cols;
  if (row >= output.rows) return;
  // Only bf16 comes in eights, which spares the loop a branch.
  const DType type = kSize > 1 ? DType::bf16 : output.type;
  Floats<kSize> sums{};
  if (op.dense.down != nullptr) sums = load<kSize>(output.data, type, row * output.cols + col);
#pragma unroll 5
  for (int i = 0; i < op.chosen; ++i) {
    const int64_t choice = row * op.chosen + i;
    add_scaled(sums, op.chosen_weights[choice],
               load<kSize>(results, type, int64_t{places[choice]} * output.cols + col));
  }
  store(output.data, type, row * output.cols + col, sums);
}

}  // namespace

void choose_experts(Context& context, const Route& op, const Rows& logits) {
  launch(context, choose_for_row, {dim3(logits.rows), 32, 8 * op.plan.experts}, op, logits.as<float>());
}

ExpertSorter::ExpertSorter(Layout& layout, const FeedForward& op, int rows_in_batch)
    : op_(op),
      rows_in_batch_(rows_in_batch),
      experts_(op.experts ? op.experts.down->shape().count : 0),
      choices_(op.experts ? op.input.rows * op.chosen : 0),
      batch_bound_(std::min(choices_, choices_ / rows_in_batch + experts_)),
      counts_(layout.add(sizeof(int32_t) * (experts_ + 1))),
      batches_(layout.add(sizeof(Batch) * batch_bound_)),
      places_(layout.add(sizeof(int32_t) * choices_)),
      input_rows_(layout.add(sizeof(int32_t) * choices_)) {}

Grouping ExpertSorter::sort(Context& context, void* memory) const {
  auto* counts = at_offset<int32_t>(memory, counts_);
  auto* batches = at_offset<Batch>(memory, batches_);
  auto* places = at_offset<int32_t>(memory, places_);
  auto* input_rows = at_offset<int32_t>(memory, input_rows_);
  const int count_bytes = sizeof(int32_t) * experts_;
  check(cudaMemsetAsync(counts, 0, count_bytes, context.stream));
  launch(context, count_choices, {dim3(ceil_div(choices_, 1024)), 1024, count_bytes}, op_.chosen_experts,
         choices_, experts_, counts, places);
  launch(context, list_batches, grid_for(32, 32), counts, experts_, rows_in_batch_, batches);
  launch(context, place_choices, grid_for(choices_), op_, counts, places, input_rows);
  return {batches, counts + experts_, batch_bound_, input_rows};
}

void ExpertSorter::combine(Context& context, void* memory, const Rows& results) const {
  const bool wide = results.type == DType::bf16 && results.cols % 8 == 0;
  launch(context, wide ? add_results<8> : add_results<1>,
         grid_for(int64_t{op_.output.rows} * results.cols / (wide ? 8 : 1)), op_,
         at_offset<int32_t>(memory, places_), results.data);
}

}  // namespace hysparse::cuda
