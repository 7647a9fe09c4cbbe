// A pooled selection, in one launch from attention's maxima. A block of threads makes one list.
#include "backend/cuda/attention/best.cuh"
#include "backend/cuda/attention/candidates.cuh"
#include "backend/cuda/elements.cuh"
#include "backend/cuda/launch.cuh"

namespace hysparse::cuda::attention {
namespace {

static_assert(kPooledBlock == kStripKeys);

// Sums over the units that share a list, from `first_unit` on, and over their heads, so many at a time.
template <int kHeads>
__device__ void score_blocks(const Problem& p, const Selecting& s, int first_unit, int blocks,
                             float* scores) {
  const int units = s.pooling.rows * (s.pooling.heads ? p.cache.heads : 1);
  const int unit_step = s.pooling.heads ? 1 : p.cache.heads;
#pragma unroll 1
  for (int block = threadIdx.x; block < blocks; block += kChoosingThreads) {
    float sum = block == 0 ? INFINITY : 0;
#pragma unroll 1
    for (int member = 0; member < p.group; member += kHeads) {
#pragma unroll 4
      for (int index = 0; index < units; ++index) {
        const int unit = first_unit + index * unit_step;
        const Floats<kHeads> maxima = load<kHeads>(p.maxima, (unit * p.strips + block) * p.group + member);
        const Floats<kHeads> normalizers = load<kHeads>(p.normalizers, unit * p.group + member);
#pragma unroll
        for (int i = 0; i < kHeads; ++i) sum += fast_exp2(maxima.at[i] - normalizers.at[i]);
      }
    }
    scores[block] = sum;
  }
}

__global__ __launch_bounds__(kChoosingThreads) void choose_pooled_kernel(const Problem p, const Selecting s) {
  // Choosing passes over these several times, and decode waits for it.
  __shared__ __align__(16) float few_scores[kMostWithoutShortlist];
  __shared__ int32_t few_best[kChoosingThreads];
  const int kv_head = blockIdx.x % p.cache.heads;
  const int first_unit = blockIdx.x / p.cache.heads * s.pooling.rows * p.cache.heads;
  const int64_t unit = first_unit + kv_head;
  const Candidates candidates(p, s, unit);  // from the step's tables, which no kernel writes
  const int blocks = candidates.whole_segments;
  const int wanted = min(blocks, max(1, candidates.blocks / kPooledBlock));
  float* scores = blocks <= kMostWithoutShortlist ? few_scores : s.segment_scores + unit * p.strips;
  int32_t* best = wanted <= kChoosingThreads ? few_best : s.best_blocks + unit * s.best_bound;
  await_inputs();

  const bool choosing = wanted < blocks;
  if (choosing) {
    if (p.group % 4 == 0) {
      score_blocks<4>(p, s, first_unit + (s.pooling.heads ? 0 : kv_head), blocks, scores);
    } else {
      score_blocks<1>(p, s, first_unit + (s.pooling.heads ? 0 : kv_head), blocks, scores);
    }
    __syncthreads();
    choose_best(scores, blocks, wanted, best, s.shortlist + unit * s.shortlist_bound);
  }

  const int64_t list = int64_t{candidates.row / s.pooling.rows} * p.cache.heads + kv_head;
  int32_t* __restrict__ slots = s.output.slots + list * s.output.capacity;
  const int32_t* __restrict__ table = candidates.slots;
  const int skipped = (blocks - wanted) * kPooledBlock;
  const int count = candidates.position + s.output.tile - skipped;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kChoosingThreads) {
    const bool chosen = choosing && i < wanted * kPooledBlock;
    slots[i] = table[chosen ? best[i / kPooledBlock] * kPooledBlock + i % kPooledBlock : i + skipped];
  }
  if (threadIdx.x == 0) s.output.counts[list] = count;
}

}  // namespace

void launch_pooled_choice(const Context& context, const Problem& problem, const Selecting& selecting) {
  launch(context, choose_pooled_kernel, {dim3(units_of(problem) / selecting.pooling.rows), kChoosingThreads},
         problem, selecting);
}

}  // namespace hysparse::cuda::attention
