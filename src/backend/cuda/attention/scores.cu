// Scores tokens for selection on tensor cores: each one's best log-probability among a group's heads.
#include <algorithm>

#include "backend/cuda/attention/candidates.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/mma.cuh"

namespace hysparse::cuda::attention {
namespace {

constexpr int kTileHeads = 64;
constexpr int kTileKeys = 64;

// Keys are the product's rows, so each warp multiplies the keys that it gathered and waits for no other.
template <int kDim>
__global__ __launch_bounds__(128) void scores_kernel(const Problem p, const Selecting s) {
  using Queries = Tile<kTileHeads, kDim>;
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ __align__(8) float normalizers[kLargestScoredGroup];
  const Tile<kTileKeys, kDim> keys{shared_address(shared)};
  const auto queries = [&](int member) {
    return Queries{keys.base + keys.kBytes + member / kTileHeads * Queries::kBytes};
  };
  await_inputs();
  const Candidates candidates(p, s, blockIdx.x);
  int first = blockIdx.y * kTileKeys;
  if (first >= candidates.scored) return;
  const int stride = gridDim.y * kTileKeys;
  const Source source = cache_source(p, p.cache.keys, kDim, first_column(p, candidates.kv_head, kDim));
  const auto slot_from = [&](int index) {
    index += keys.lane_row();
    if (index >= candidates.scored) return kNoRow;
    const int slot = candidates.slot_of_scored(index);
    return p.cache.head_pages != nullptr ? p.cache.entry_in(p.cache.head_pages, slot, candidates.kv_head)
                                         : slot;
  };

  const int first_query = candidates.row * p.heads + candidates.kv_head * p.group;
  for (int member = 0; member < p.group; member += kTileHeads) {
    const int own = member + Queries::lane_row();
    queries(member).gather(query_source(p), own < p.group ? first_query + own : kNoRow);
  }
  normalizers[threadIdx.x] =
      threadIdx.x < p.group ? p.normalizers[int64_t{blockIdx.x} * p.group + threadIdx.x] : INFINITY;
  int next_slot = slot_from(first + stride);
  keys.gather(source, slot_from(first));
  await_copies();
  __syncthreads();

  float* scores = s.token_scores + int64_t{blockIdx.x} * s.scored_bound;
  for (; first < candidates.scored; first += stride) {
    await_copies();
    if (source.fp8) keys.widen();
    __syncwarp();
    uint32_t left[kDim / 16][4];
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) load_left(left[step], keys, keys.first_warp_row(), step);
    __syncwarp();
    if (first + stride < candidates.scored) keys.gather(source, next_slot);
    next_slot = slot_from(first + 2 * stride);

    float best[2] = {-INFINITY, -INFINITY};
#pragma unroll 2
    for (int member = 0; member < p.group; member += 16) {
      float sums[8] = {};
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        uint32_t right[4];
        load_rows_right(right, queries(member), member % kTileHeads, step);
        multiply_add(sums, left[step], right);
        multiply_add(sums + 4, left[step], right + 2);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float normalizer = normalizers[member + i / 4 * 8 + lane_id() % 4 * 2 + i % 2];
        best[i / 2 % 2] = fmaxf(best[i / 2 % 2], __fmul_rn(sums[i], p.scale) - normalizer);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float score = max_over_lanes<4>(best[r]);
      const int index = first + keys.first_warp_row() + lane_id() / 4 + 8 * r;
      if (lane_id() % 4 == 0 && index < candidates.scored) scores[index] = score;
    }
  }
}

}  // namespace

void launch_scores(const Context& context, const Problem& problem, const Selecting& selecting) {
  const int units = units_of(problem);
  const int wanted = units == 1 ? 2 * context.sm_count : ceil_div(12 * context.sm_count, units);
  const int parts = std::min(ceil_div(selecting.scored_bound, kTileKeys), wanted);
  with_head_sizes(problem.cache, [&]<int kDim>(Size<kDim>, auto) {
    const int shared_bytes = 2 * kDim * (kTileKeys + round_up(problem.group, kTileHeads));
    if constexpr (kDim <= kWidestScoredHead)
      launch(context, scores_kernel<kDim>, {dim3(units, parts), 128, shared_bytes}, problem, selecting);
  });
}

}  // namespace hysparse::cuda::attention
