// Attention with mma.sync. Values arrive while keys are multiplied, and the next keys while values are.
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/mma.cuh"

namespace hysparse::cuda::attention {
namespace {

constexpr int kRows = kPortableTile.rows;
constexpr int kKeys = kPortableTile.keys;

template <typename Tile>
__device__ void await_tile(Tile tile, const Source& source) {
  await_copies();
  if (source.fp8) tile.widen();
  __syncthreads();
}

template <int kKeyDim, int kValueDim>
__global__ __launch_bounds__(128) void portable_kernel(const Problem p) {
  extern __shared__ __align__(128) std::byte shared[];
  const Tile<kRows, kKeyDim> queries{shared_address(shared)};
  const Tile<kKeys, kKeyDim> keys{queries.base + queries.kBytes};
  const Tile<kKeys, kValueDim> values{keys.base + keys.kBytes};
  await_inputs();
  const Work work = locate<kRows, kKeys>(p, blockIdx.x);
  const Source key_rows = key_source(p, work);
  const Source value_rows = value_source(p, work);
  const int warp_row = queries.first_warp_row();
  const bool has_rows = warp_row < work.pairs;
  Softmax<kKeys, kValueDim> softmax(p, work, warp_row);

  const auto row_from = [&](int key) {
    return cache_row(p, work, key + keys.lane_row(), slot_of(p, work, key + keys.lane_row()));
  };
  int number = row_from(work.first_key);
  if (work.first_key < work.end_key) {
    queries.gather(query_source(p), query_number(p, work, queries.lane_row()));
    keys.gather(key_rows, number);
  }
  for (int key = work.first_key; key < work.end_key; key += kKeys) {
    await_tile(keys, key_rows);
    values.gather(value_rows, number);
    number = row_from(key + kKeys);
    if (has_rows) {
#pragma unroll
      for (float& score : softmax.scores) score = 0;
#pragma unroll
      for (int step = 0; step < kKeyDim / 16; ++step) {
        uint32_t left[4];
        load_left(left, queries, warp_row, step);
#pragma unroll
        for (int row = 0; row < kKeys; row += 16) {
          uint32_t right[4];
          load_rows_right(right, keys, row, step);
          multiply_add(softmax.scores + row / 2, left, right);
          multiply_add(softmax.scores + row / 2 + 4, left, right + 2);
        }
      }
      if (p.squared) {
        softmax.template weigh<true>(p, key);
      } else {
        softmax.weigh(p, key);
      }
      softmax.rescale();
      softmax.pack();
    }

    await_tile(values, value_rows);
    if (key + kKeys < work.end_key) keys.gather(key_rows, number);
    if (has_rows) {
#pragma unroll
      for (int row = 0; row < kKeys; row += 16) {
#pragma unroll
        for (int step = 0; step < kValueDim / 16; ++step) {
          uint32_t right[4];
          load_columns_right(right, values, row, step);
          multiply_add(softmax.output + step * 8, softmax.weights + row / 4, right);
          multiply_add(softmax.output + step * 8 + 4, softmax.weights + row / 4, right + 2);
        }
      }
    }
  }
  if (has_rows) softmax.store(p, work, values.base + values.kBytes + threadIdx.x / 32 * kStagingBytes);
}

}  // namespace

void launch_portable(const Context& context, const Problem& problem) {
  with_head_sizes(problem.cache, [&]<int kKeyDim, int kValueDim>(Size<kKeyDim>, Size<kValueDim>) {
    launch(context, portable_kernel<kKeyDim, kValueDim>,
           {dim3(problem.items), 128, portable_bytes(kKeyDim, kValueDim)}, problem);
  });
}

}  // namespace hysparse::cuda::attention
