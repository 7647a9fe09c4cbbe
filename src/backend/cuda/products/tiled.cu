// The portable tiled kernel, and the choice between it and Hopper's.
#include <algorithm>

#include "backend/cuda/mma.cuh"
#include "backend/cuda/products/panels.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kStages = 3;
constexpr int kRowBytes = 2 * kBlockCols + 16;  // padded, so that rows fall in different banks
constexpr int kStageBytes = kPortableBatchRows * kRowBytes;

// No two warps share weights, so those go straight to registers, one block ahead.
template <typename Reader>
__global__ void __launch_bounds__(32 * kPanelStrips)
    multiply_panel(const __grid_constant__ TiledProduct tiled) {
  extern __shared__ __align__(16) std::byte stages[];
  await_inputs();
  const Multiplication& product = tiled.product;
  const WeightView& weight = product.weight;
  const int batches = batch_count(product, kPortableBatchRows);
  if (blockIdx.x >= batches * tiled.panels * tiled.splits) return;
  const Item item = item_at(tiled, blockIdx.x, batches, kPortableBatchRows);
  const bool grouped = Reader::grouped(weight);
  const int tile =
      item.batch.expert * weight.tiles + min(item.panel * kPanelTiles + 2 * warp_id(), weight.tiles - 2);

  int sources[kPortableBatchRows / 32];
#pragma unroll
  for (int i = 0; i < kPortableBatchRows / 32; ++i) {
    const int row = 32 * i + threadIdx.x / 8;
    sources[i] = row < item.batch.rows ? input_row(product, item.batch.first + row) : -1;
  }
  const auto stage_of = [&](int block) { return shared_address(stages) + block % kStages * kStageBytes; };
  const auto fetch_inputs = [&](int block) {
#pragma unroll
    for (int i = 0; i < kPortableBatchRows / 32; ++i) {
      if (sources[i] < 0 || block >= item.end_block) continue;
      const int col = block * kBlockCols + threadIdx.x % 8 * 8;
      const auto* row =
          static_cast<const __nv_bfloat16*>(product.input.data) + int64_t{sources[i]} * weight.cols;
      copy_chunk(stage_of(block) + (32 * i + threadIdx.x / 8) * kRowBytes + threadIdx.x % 8 * 16,
                 row + min(col, weight.cols - 8), col < weight.cols);
    }
    commit_copies();
  };
  Reader fragments[2];
  const auto fetch_weights = [&](int block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::byte* own =
          weight.data + (int64_t{tile + half} * weight.blocks + block) * Reader::stride(weight);
      fragments[half].load(own);
      if (grouped) fragments[half].load_scales(weight, own, tile + half, block);
    }
  };

  float sums[2][kPortableBatchRows / 2] = {};
  fetch_weights(item.first_block);
  for (int stage = 0; stage < kStages - 1; ++stage) fetch_inputs(item.first_block + stage);
#pragma unroll 1
  for (int block = item.first_block; block < item.end_block; ++block) {
    uint32_t left[2][kSteps][4];
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) fragments[i % 2].decode(weight, i / 2, grouped, left[i % 2][i / 2]);
    await_copies<kStages - 2>();
    __syncthreads();
    fetch_inputs(block + kStages - 1);
    if (block + 1 < item.end_block) fetch_weights(block + 1);
    const uint32_t inputs = stage_of(block) + lane_id() % 8 * kRowBytes + lane_id() / 8 * 16;
#pragma unroll
    for (int first = 0; first < kPortableBatchRows; first += 32) {
      if (first >= item.batch.rows) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = first + i % 4 * 8;
        uint32_t right[4];
        attention::load_matrices(right, inputs + row * kRowBytes + i / 4 * 64);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          attention::multiply_add(sums[j % 2] + row / 2, left[j % 2][i / 4 * 2 + j / 2], right + j / 2 * 2);
      }
    }
  }
  store_strip(product, item, warp_id(), sums);
}

__global__ void add_splits(Multiplication product, const float2* sums, int splits) {
  await_inputs();
  const int pairs = product.weight.padded_rows() / 2;
  const int64_t count = int64_t{product.output.rows} * pairs;
  if (thread_id() >= count) return;
  float2 total{0, 0};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const float2 part = sums[split * count + thread_id()];
    total = {total.x + part.x, total.y + part.y};
  }
  store_pair(product, thread_id() / pairs, thread_id() % pairs * 2, total);
}

}  // namespace

int batch_rows(const Context& context) { return context.hopper ? kHopperBatchRows : kPortableBatchRows; }

void launch_portable(Context& context, const TiledProduct& tiled, int item_bound) {
  with_fragment(tiled.product.weight, [&](auto tag) {
    launch(context, multiply_panel<typename decltype(tag)::type>,
           {dim3(item_bound), 32 * kPanelStrips, kStages * kStageBytes}, tiled);
  });
}

void multiply_tiled(Context& context, const Multiplication& product) {
  multiply_tiled(context, product, context.hopper ? launch_hopper : launch_portable);
}

void multiply_tiled(Context& context, const Multiplication& product,
                    const std::function<void(Context&, const TiledProduct&, int)>& launch_items) {
  const WeightView& weight = product.weight;
  TiledProduct tiled{product, ceil_div(weight.tiles, kPanelTiles)};
  const int items = batch_bound(product, batch_rows(context)) * tiled.panels;
  // Too few items to occupy the GPU are split, as long as each part is long enough to fill its pipeline.
  tiled.splits = std::max(1, std::min(context.sm_count / items, weight.blocks / 4));
  const bool direct = tiled.splits == 1 && weight.rows % 4 == 0;
  Rows& sums = tiled.product.output;
  Multiplication finish = product;
  if (!direct) {
    sums = {nullptr, DType::f32, product.output.rows, weight.padded_rows()};
    sums.data = context.workspace(bytes_of(DType::f32, int64_t{tiled.splits} * sums.rows * sums.cols));
    // Only an item knows its expert.
    (product.grouping.batches != nullptr ? finish : tiled.product).bias = nullptr;
    tiled.product.weight.gated = false;
    tiled.product.activation = {};
  }
  launch_items(context, tiled, items * tiled.splits);
  if (!direct) {
    launch(context, add_splits, grid_for(int64_t{sums.rows} * sums.cols / 2), finish, sums.as<float2>(),
           tiled.splits);
  }
}

}  // namespace hysparse::cuda
