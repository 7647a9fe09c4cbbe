// A block, or a cluster of them, for each row. Nothing is sorted: top-k and top-p each find the last rank
// that they keep by a radix search. Probabilities are integers, so sums are exact and a seed always draws the
// same token.
#include "backend/cuda/cluster.cuh"
#include "backend/cuda/rows.h"

namespace hysparse::cuda {
namespace {

constexpr int kSampleThreads = 1024;
constexpr int kDigitBits = 10;  // a bin for each thread
constexpr float kCertain = 0x1p31F;

// Higher for a higher logit, and then for a lower id.
using Rank = unsigned long long;
using Mass = unsigned long long;

template <int kBlocks>
struct Logits {
  const float* values;
  int count;

  __device__ int id_bits() const { return 32 - __clz(count); }
  __device__ Rank rank(int id, float value) const {
    return Rank{sortable(value)} << id_bits() | (count - id);
  }
  __device__ int id_of(Rank rank) const {
    return count - static_cast<int>(rank & ((Rank{1} << id_bits()) - 1));
  }

  // Visits the ids from `first` in steps of `step`, with many loads in flight.
  template <typename Visit>
  __device__ void visit(int first, int end, int step, Visit visit) const {
    constexpr int kAhead = 8;
    for (; first < end; first += kAhead * step) {
      float loaded[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) loaded[i] = values[min(first + i * step, end - 1)];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i * step < end) visit(first + i * step, loaded[i]);
      }
    }
  }
  template <typename Visit>
  __device__ void visit_all(Visit each) const {
    visit(Cluster<kBlocks>::block() * kSampleThreads + threadIdx.x, count, kBlocks * kSampleThreads, each);
  }

  __device__ int best() const {
    Rank highest = 0;
    visit_all([&](int id, float value) { highest = max(highest, rank(id, value)); });
    return id_of(Cluster<kBlocks>::reduce(highest, [](Rank a, Rank b) { return max(a, b); }));
  }
};

// The sum over the earlier threads.
__device__ Mass mass_before(Mass own) {
  __shared__ Mass of_warps[kSampleThreads / 32];
  Mass sum = own;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Mass earlier = __shfl_up_sync(kAllLanes, sum, step);
    if (lane_id() >= step) sum += earlier;
  }
  __syncthreads();
  if (lane_id() == 31) of_warps[warp_id()] = sum;
  __syncthreads();
  return sum - own + sum_over_lanes<32>(lane_id() < warp_id() ? of_warps[lane_id()] : 0);
}

struct Crossing {
  int thread;
  Mass remaining;  // of the target, within that thread's mass
};

// The first thread at which the running sum of masses exceeds `target`; the first of all if there is none.
__device__ Crossing find_crossing(Mass own, Mass target) {
  __shared__ Crossing found;
  __syncthreads();
  if (threadIdx.x == 0) found = {0, 0};
  const Mass before = mass_before(own);
  if (before <= target && target - before < own) found = {static_cast<int>(threadIdx.x), target - before};
  __syncthreads();
  return found;
}

// The best ranks down to this one are the fewest that weigh at least `needed`.
template <int kBlocks, typename Weigh>
__device__ Rank last_rank(const Logits<kBlocks>& logits, Mass needed, Weigh weigh) {
  // Shared memory has fast atomics only for 32 bits.
  __shared__ uint32_t low_words[kSampleThreads];
  __shared__ uint32_t high_words[kSampleThreads];
  __shared__ uint32_t members[kSampleThreads];
  using Team = Cluster<kBlocks>;
  Rank prefix = 0;
  Mass target = needed - 1;
  const int bits = 32 + logits.id_bits();
  for (int known = bits, shift; known > 0; known = shift) {
    shift = max(known - kDigitBits, 0);
    const uint32_t last_bin = (1 << (known - shift)) - 1;
    __syncthreads();
    low_words[threadIdx.x] = high_words[threadIdx.x] = members[threadIdx.x] = 0;
    __syncthreads();
    logits.visit_all([&](int id, float value) {
      const Rank rank = logits.rank(id, value);
      const uint32_t weight = (rank ^ prefix) >> known == 0 ? weigh(id, value) : 0;
      if (weight == 0) return;
      const uint32_t bin = last_bin - (rank >> shift & last_bin);
      if (atomicAdd(&low_words[bin], weight) > ~weight) atomicAdd(&high_words[bin], 1);
      if (known < bits) atomicAdd(&members[bin], 1);
    });
    Team::meet();
    Mass mass = 0;
    uint32_t count = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      mass += Mass{Team::in_block(high_words, block)[threadIdx.x]} << 32 |
              Team::in_block(low_words, block)[threadIdx.x];
      count += Team::in_block(members, block)[threadIdx.x];
    }
    Team::meet();
    const Crossing bin = find_crossing(mass, target);
    prefix |= Rank{last_bin - bin.thread} << shift;
    target = bin.remaining;
    if (__syncthreads_or(threadIdx.x == bin.thread && count == 1)) break;
  }
  return prefix;
}

template <int kBlocks>
__device__ Rank last_of_top(const Logits<kBlocks>& logits, int count) {
  return last_rank(logits, count, [](int, float) { return 1U; });
}

template <int kBlocks>
__device__ int choose(const Logits<kBlocks>& logits, const Draw& draw, int best) {
  const float highest = logits.values[best];
  const float sharpness = fminf(1 / draw.temperature, 1e30F);
  Rank last = draw.top_k > 0 && draw.top_k < logits.count ? last_of_top(logits, draw.top_k) : 0;
  float floor = 0;
  const auto weigh = [&](int id, float value) {
    const float likelihood = __expf((value - highest) * sharpness);
    return likelihood >= floor && logits.rank(id, value) >= last ? __float2uint_rn(likelihood * kCertain) : 0;
  };
  const auto weigh_range = [&](int first, int end, int step) {
    Mass mass = 0;
    logits.visit(first, min(end, logits.count), step, [&](int id, float value) { mass += weigh(id, value); });
    return mass;
  };
  if (draw.top_p < 1) {
    Mass own = 0;
    logits.visit_all([&](int id, float value) { own += weigh(id, value); });
    const Mass needed = ceil(static_cast<double>(Cluster<kBlocks>::sum(own)) * draw.top_p);
    last = max(last, last_rank(logits, max(needed, Mass{1}), weigh));
  }
  floor = fminf(draw.min_p, 1);

  // The token's range of ids is found first among the warps' ranges, then among the threads'.
  constexpr int kWarps = kBlocks * kSampleThreads / 32;
  __shared__ Mass of_warps[kWarps];
  const int of_warp = round_up(ceil_div(logits.count, kWarps), 32);
  const int of_thread = ceil_div(of_warp, kSampleThreads);
  const int own_warp = Cluster<kBlocks>::block() * kSampleThreads / 32 + warp_id();
  const Mass own_mass =
      sum_over_lanes<32>(weigh_range(own_warp * of_warp + lane_id(), (own_warp + 1) * of_warp, 32));
  if (lane_id() < kBlocks) *Cluster<kBlocks>::in_block(of_warps + own_warp, lane_id()) = own_mass;
  Cluster<kBlocks>::meet();
  const Mass coarse = threadIdx.x < kWarps ? of_warps[threadIdx.x] : 0;
  const Crossing warp = find_crossing(coarse, static_cast<double>(sum_over_block(coarse)) * draw.uniform);
  const int first = warp.thread * of_warp;
  const int own = first + threadIdx.x * of_thread;
  const Crossing thread = find_crossing(weigh_range(own, own + of_thread, 1), warp.remaining);
  Mass below = 0;
  for (int i = 0, id = first + thread.thread * of_thread; i < of_thread && id < logits.count; ++i, ++id) {
    below += weigh(id, logits.values[id]);
    if (below > thread.remaining) return id;
  }
  return best;
}

template <int kBlocks>
__device__ void edit_logits(const Logits<kBlocks>& logits, const Draw& draw, float* edited) {
  const auto allowed = [&](int id) {
    return draw.mask == nullptr || (draw.mask[id / 32] >> id % 32 & 1) != 0;
  };
  logits.visit_all([&](int id, float value) { edited[id] = allowed(id) ? value : -INFINITY; });
  Cluster<kBlocks>::meet();
  for (int i = Cluster<kBlocks>::block() * kSampleThreads + threadIdx.x; i < draw.edit_count;
       i += kBlocks * kSampleThreads) {
    const LogitEdit edit = draw.edits[i];
    if (edit.token >= logits.count || !allowed(edit.token)) continue;
    float& logit = edited[edit.token];
    logit = (logit > 0 ? logit / edit.divisor : logit * edit.divisor) + edit.offset;
  }
  Cluster<kBlocks>::meet();
}

template <int kBlocks>
__device__ void list_top(const Logits<kBlocks>& logits, int count, float normalizer, Alternative* results) {
  __shared__ Rank ranks[kMaxTopLogprobs];
  __shared__ int listed;
  if (threadIdx.x == 0) listed = 0;
  const Rank last = last_of_top(logits, count);
  logits.visit_all([&](int id, float value) {
    if (logits.rank(id, value) >= last)
      Cluster<kBlocks>::in_block(ranks, 0)[atomicAdd(Cluster<kBlocks>::in_block(&listed, 0), 1)] =
          logits.rank(id, value);
  });
  Cluster<kBlocks>::meet();
  if (Cluster<kBlocks>::block() > 0 || threadIdx.x >= count) return;
  int place = 0;
  for (int i = 0; i < count; ++i) place += ranks[i] > ranks[threadIdx.x];
  const int id = logits.id_of(ranks[threadIdx.x]);
  results[place] = {id, logits.values[id] - normalizer};
}

template <int kBlocks>
__global__ void __launch_bounds__(kSampleThreads) sample_row(Sample op, float* all_edited) {
  await_inputs();
  const int64_t row = blockIdx.x / kBlocks;
  const Draw draw = op.draws[row];
  float* values = static_cast<float*>(op.logits.data) + row * op.logits.cols;
  const Logits<kBlocks> padded{values, op.logits.cols};
  const Logits<kBlocks> real{values, op.token_count};
  if (op.logit_cap != 0) {
    padded.visit_all([&](int id, float value) { values[id] = op.logit_cap * tanhf(value / op.logit_cap); });
    Cluster<kBlocks>::meet();
  }
  int token = padded.best();
  const float highest = values[token];
  float total = 0;
  padded.visit_all([&](int, float value) { total += __expf(value - highest); });
  const float normalizer = highest + logf(Cluster<kBlocks>::sum(total));

  if (draw.forced != kSampled) {
    token = draw.forced;
  } else {
    Logits candidates = real;
    if (draw.edit_count > 0 || draw.mask != nullptr) {
      edit_logits(real, draw, all_edited + row * real.count);
      candidates.values = all_edited + row * real.count;
    }
    if (candidates.values != values || token >= real.count) token = candidates.best();
    if (draw.temperature > 0) token = choose(candidates, draw, token);
  }
  Alternative* results = op.results + row * op.stride;
  if (Cluster<kBlocks>::block() == 0 && threadIdx.x == 0) results[0] = {token, values[token] - normalizer};
  if (draw.top_count > 0) list_top(real, min(draw.top_count, real.count), normalizer, results + 1);
}

}  // namespace

void sample(Context& context, const Sample& op) {
  void* edited = context.scratch(bytes_of(DType::f32, int64_t{op.logits.rows} * op.token_count));
  constexpr int kWorthSpreading = 16384;
  const bool spread = context.hopper && op.logits.cols >= kWorthSpreading &&
                      op.logits.rows * kClusterBlocks <= context.sm_count;
  const unsigned blocks = spread ? kClusterBlocks : 1;
  launch(context, spread ? sample_row<kClusterBlocks> : sample_row<1>,
         {dim3(op.logits.rows * blocks), kSampleThreads, 0, blocks}, op, static_cast<float*>(edited));
}

}  // namespace hysparse::cuda
