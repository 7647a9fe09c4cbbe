#include <algorithm>

#include "backend/cuda/elements.cuh"
#include "backend/cuda/experts.h"

namespace hysparse::cuda {
namespace {

struct Candidate {
  uint32_t key;
  int32_t expert;
};

// A block for each row. Each lane number has a best expert; whatever ranks below `chosen` of those cannot be
// chosen, which leaves few enough to rank by counting.
__global__ void choose_for_row(Route op, const float* all_logits) {
  extern __shared__ Candidate candidates[];
  __shared__ uint32_t best_of_lane[32];
  __shared__ int candidate_count;
  const RoutingPlan& plan = op.plan;
  auto* keys = reinterpret_cast<uint32_t*>(candidates + plan.experts);
  auto* scores = reinterpret_cast<float*>(keys + plan.experts);
  const int64_t row = blockIdx.x;
  const auto for_each_expert = [&](auto visit) {
#pragma unroll 4
    for (int expert = threadIdx.x; expert < plan.experts; expert += blockDim.x) visit(expert);
  };
  if (threadIdx.x < 32) best_of_lane[threadIdx.x] = 0;
  if (threadIdx.x == 0) candidate_count = 0;
  for_each_expert([&](int i) { keys[i] = op.bias != nullptr ? __float_as_uint(op.bias[i]) : 0; });
  __syncthreads();
  await_inputs();

  float highest = -INFINITY;
  for_each_expert([&](int i) {
    scores[i] = __ldcg(all_logits + row * plan.experts + i);
    if (plan.bias == RouterBias::logits) scores[i] += __uint_as_float(keys[i]);
    highest = fmaxf(highest, scores[i]);
  });
  const bool softmax = plan.score == RouterScore::softmax;
  float normalizer = 0;
  if (softmax) {
    highest = max_over_block(highest);
    for_each_expert([&](int i) { normalizer += expf(scores[i] - highest); });
    normalizer = sum_over_block(normalizer);
  }
  uint32_t best = 0;
  for_each_expert([&](int i) {
    const float score = softmax ? __fdividef(expf(scores[i] - highest), normalizer) : gate_of(scores[i]);
    // Without a bias the logits rank alike, and cannot tie by saturating.
    const float ranked = op.bias != nullptr && plan.bias == RouterBias::ranked_scores ? score : scores[i];
    keys[i] = sortable(plan.bias == RouterBias::logits ? ranked : ranked + __uint_as_float(keys[i]));
    best = max(best, keys[i]);
    scores[i] = score;
  });
  atomicMax(&best_of_lane[lane_id()], best);
  __syncthreads();

  best = best_of_lane[lane_id()];
  int as_good = 0;
#pragma unroll
  for (const uint32_t key : best_of_lane) as_good += key >= best;
  const uint32_t threshold = __reduce_max_sync(kAllLanes, as_good >= plan.chosen ? best : 0);
  for_each_expert([&](int i) {
    if (keys[i] >= threshold) candidates[atomicAdd(&candidate_count, 1)] = {keys[i], i};
  });
  __syncthreads();
  if (warp_id() > 0) return;

  uint32_t* chosen = keys;
  for (int i = lane_id(); i < candidate_count; i += 32) {
    const Candidate own = candidates[i];
    int rank = 0;
#pragma unroll 4
    for (int j = 0; j < candidate_count; ++j) {
      const Candidate other = candidates[j];
      rank += other.key > own.key || (other.key == own.key && other.expert < own.expert);
    }
    chosen[rank] = own.expert;
  }
  __syncwarp();
  float total = 0;
  for (int i = lane_id(); i < plan.chosen; i += 32) total += scores[chosen[i]];
  total = sum_over_lanes<32>(total);
  float factor = plan.scale / (plan.normalize ? total : 1);
  int kept = plan.chosen;
  if (op.kept_mass < 1) {
    float mass = scores[chosen[0]];
    for (kept = 1; kept < plan.chosen && mass < op.kept_mass * total; ++kept) mass += scores[chosen[kept]];
    factor *= total / mass;
  }
  for (int i = lane_id(); i < plan.chosen; i += 32) {
    op.experts[row * plan.chosen + i] = i < kept ? static_cast<int32_t>(chosen[i]) : kNoExpert;
    op.weights[row * plan.chosen + i] =
        i < kept ? scores[chosen[i]] * factor * (op.scales != nullptr ? op.scales[chosen[i]] : 1) : 0;
  }
}

// Gives each choice a place among its expert's. The order varies, but no result depends on it.
__global__ void count_choices(const int32_t* chosen, int choices, int experts, int32_t* counts,
                              int32_t* places) {
  extern __shared__ int32_t local_counts[];
  await_inputs();
  for (int i = threadIdx.x; i < experts; i += blockDim.x) local_counts[i] = 0;
  __syncthreads();
  const int expert = thread_id() < choices ? chosen[thread_id()] : kNoExpert;
  const bool active = expert != kNoExpert;
  const int place = active ? atomicAdd(&local_counts[expert], 1) : 0;
  __syncthreads();
  for (int i = threadIdx.x; i < experts; i += blockDim.x) {
    if (local_counts[i] > 0) local_counts[i] = atomicAdd(&counts[i], local_counts[i]);
  }
  __syncthreads();
  if (active) places[thread_id()] = local_counts[expert] + place;
}

// One warp turns the counts into each expert's first row, and lists the batches.
__device__ void list_by_warp(int32_t* counts, int experts, int rows_in_batch, Batch* batches,
                             int32_t* totals) {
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
  if (lane_id() < 3) totals[lane_id()] = lane_id() == 0 ? batches_before : 0;
}

__global__ void list_batches(int32_t* counts, int experts, int rows_in_batch, Batch* batches) {
  await_inputs();
  list_by_warp(counts, experts, rows_in_batch, batches, counts + experts);
}

// All three steps, where one block has a thread for each choice.
__global__ void sort_few_choices(FeedForward op, int experts, int rows_in_batch, Batch* batches,
                                 int32_t* totals, int32_t* places, int32_t* input_rows) {
  extern __shared__ int32_t local_counts[];
  for (int i = threadIdx.x; i < experts; i += blockDim.x) local_counts[i] = 0;
  __syncthreads();
  await_inputs();
  const bool real = threadIdx.x < op.input.rows * op.chosen;
  const int expert = real ? op.chosen_experts[threadIdx.x] : kNoExpert;
  const int place = expert != kNoExpert ? atomicAdd(&local_counts[expert], 1) : 0;
  __syncthreads();
  if (warp_id() == 0) list_by_warp(local_counts, experts, rows_in_batch, batches, totals);
  __syncthreads();
  if (real) places[threadIdx.x] = expert != kNoExpert ? local_counts[expert] + place : kNoExpert;
  if (expert != kNoExpert) input_rows[local_counts[expert] + place] = threadIdx.x / op.chosen;
}

__global__ void place_choices(FeedForward op, const int32_t* first_rows, int32_t* places,
                              int32_t* input_rows) {
  await_inputs();
  const int64_t choice = thread_id();
  if (choice >= int64_t{op.input.rows} * op.chosen) return;
  if (op.chosen_experts[choice] == kNoExpert) {
    places[choice] = kNoExpert;
    return;
  }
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
  if (op.dense_gates != nullptr) sums = sums * gate_of(op.dense_gates[row]);
#pragma unroll 5
  for (int i = 0; i < op.chosen; ++i) {
    const int64_t choice = row * op.chosen + i;
    const int64_t place = places[choice];
    add_scaled(sums, op.chosen_weights[choice],
               place != kNoExpert ? load<kSize>(results, type, place * output.cols + col) : Floats<kSize>{});
  }
  store(output.data, type, row * output.cols + col, sums);
}

}  // namespace

void choose_experts(Context& context, const Route& op, const Rows& logits) {
  const int experts_for_thread = logits.rows > context.sm_count ? 8 : 2;
  const int threads = std::min(256, round_up(ceil_div(logits.cols, experts_for_thread), 32));
  launch(context, choose_for_row, {dim3(logits.rows), threads, 16 * logits.cols}, op, logits.as<float>());
}

ExpertSorter::ExpertSorter(Layout& layout, const FeedForward& op, int rows_in_batch)
    : op_(op),
      rows_in_batch_(rows_in_batch),
      experts_(op.experts ? op.experts.down->shape().count : 0),
      choices_(op.experts ? op.input.rows * op.chosen : 0),
      batch_bound_(std::min(choices_, choices_ / rows_in_batch + experts_)),
      counts_(layout.add(sizeof(int32_t) * (experts_ + 3))),
      batches_(layout.add(sizeof(Batch) * batch_bound_)),
      places_(layout.add(sizeof(int32_t) * choices_)),
      input_rows_(layout.add(sizeof(int32_t) * choices_)) {}

Groupings ExpertSorter::sort(Context& context, void* memory) const {
  auto* counts = at_offset<int32_t>(memory, counts_);
  auto* batches = at_offset<Batch>(memory, batches_);
  auto* places = at_offset<int32_t>(memory, places_);
  auto* input_rows = at_offset<int32_t>(memory, input_rows_);
  const int count_bytes = sizeof(int32_t) * experts_;
  int32_t* totals = counts + experts_;
  if (choices_ <= 1024) {
    launch(context, sort_few_choices, {dim3(1), round_up(choices_, 32), count_bytes}, op_, experts_,
           rows_in_batch_, batches, totals, places, input_rows);
  } else {
    check(cudaMemsetAsync(counts, 0, count_bytes, context.stream));
    launch(context, count_choices, {dim3(ceil_div(choices_, 1024)), 1024, count_bytes}, op_.chosen_experts,
           choices_, experts_, counts, places);
    launch(context, list_batches, grid_for(32, 32), counts, experts_, rows_in_batch_, batches);
    launch(context, place_choices, grid_for(choices_), op_, counts, places, input_rows);
  }
  return {{batches, totals, batch_bound_, totals + 1, input_rows},
          {batches, totals, batch_bound_, totals + 2}};
}

void ExpertSorter::combine(Context& context, void* memory, const Rows& results) const {
  const bool wide = results.type == DType::bf16 && results.cols % 8 == 0;
  launch(context, wide ? add_results<8> : add_results<1>,
         grid_for(int64_t{op_.output.rows} * results.cols / (wide ? 8 : 1)), op_,
         at_offset<int32_t>(memory, places_), results.data);
}

}  // namespace hysparse::cuda
