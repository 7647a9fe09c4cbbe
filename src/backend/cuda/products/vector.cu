// Matrix-vector products, as decoding has them. A block of threads stays on each multiprocessor, keeps the input in
// shared memory, and takes a run of tiles, which it fetches into L2 ahead of their use. It fills half of the
// registers, so that the next kernel can start beside it and fetch its own.
#include <algorithm>

#include "backend/cuda/prefetch.cuh"
#include "backend/cuda/products/copies.cuh"
#include "backend/cuda/products/outputs.cuh"
#include "backend/cuda/products/vector_unit.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kVectorWarps = 16;
constexpr int kVectorThreads = 32 * kVectorWarps;
constexpr int kZeroBytes = kMostUnitBlocks * kStagedBlockBytes;
constexpr int kMostVectorBytes = 99 << 10;  // of shared memory

// A job's work is a list of tiles, each times `chosen`. An item of it has `parts` units.
struct VectorJob {
  Multiplication product;
  const int32_t* experts = nullptr;  // [row, chosen]
  const float* shares = nullptr;     // likewise; if there are no experts, logits whose sigmoids are the shares
  int chosen = 1;
  bool usual = false;
  int parts = 0;
  int first_item = 0;             // among those of all jobs
  int staged_rows = 0;            // none if it shares the first job's input
  int staged_at = 0;
  int staged_stride = 0;
};

// Without experts there is one row of blocks, which takes `rows` side by side. With them, there is one for each row.
struct VectorJobs {
  VectorJob at[kMostProductsInLaunch];
  int count = 0;
  int rows = 1;
  bool joined = false;  // the items of a tile are added up, over all jobs, and each has an input of its own
  bool late = false;    // the kernel before this one chooses the experts
  int share = 0;        // of a block: items, or tiles if they are joined
  int items_at = 0;
  int sums_at = 0;
  int ahead = 0;  // bytes that each warp fetches
  MixNorm norm;  // if it has streams, it makes the input, and the last block does nothing else
  uint32_t* readers = nullptr;  // of its streams so far
};

struct VectorItem {
  int32_t tile;  // counted through all the matrices; negative for no expert
  uint32_t input;
  float share;
};

// What a block has of a job. Each warp takes a run of its units, and leaves a sum for each item that the run meets.
struct JobShare {
  int first = 0;
  int count = 0;
  int item = 0;  // among the block's
  int sum = 0;
  int run = 0;

  __device__ int sum_of(int own_item, int warp) const { return sum + own_item + warp; }
};

template <typename Visit>
__device__ __forceinline__ void each_share(const VectorJobs& jobs, Visit visit) {
  JobShare own;
#pragma unroll 1
  for (int index = 0; index < jobs.count; ++index) {
    const VectorJob& job = jobs.at[index];
    const int size = jobs.joined ? jobs.share * job.chosen : jobs.share;
    const int first = blockIdx.x * size - (jobs.joined ? 0 : job.first_item);
    own.first = max(first, 0);
    own.count = min(first + size, job.product.weight.tiles * job.chosen) - own.first;
    if (own.count <= 0) continue;
    own.run = ceil_div(own.count * job.parts, kVectorWarps);
    // Short jobs then go to different warps.
    visit(job, own, index % 2 == 0 ? warp_id() : kVectorWarps - 1 - warp_id());
    own.item += own.count;
    own.sum += own.count + kVectorWarps;
  }
}

__device__ void list_items(const VectorJobs& jobs, VectorItem* items) {
  each_share(jobs, [&](const VectorJob& job, const JobShare& own, int) {
    for (int i = threadIdx.x; i < own.count; i += kVectorThreads) {
      const int choice = (own.first + i) % job.chosen;
      const int index = blockIdx.y * job.chosen + choice;
      const int expert = job.experts != nullptr ? __ldcg(job.experts + index) : 0;
      const float share = job.shares != nullptr ? __ldcg(job.shares + index) : 1;
      items[own.item + i] = {expert == kNoExpert ? -1 : expert * job.product.weight.tiles + (own.first + i) / job.chosen,
                             static_cast<uint32_t>(job.staged_at + (jobs.joined ? choice * job.staged_stride : 0)),
                             job.shares != nullptr && job.experts == nullptr ? gate_of(share) : share};
    }
  });
}

__device__ const std::byte* block_at(const WeightView& weight, int tile, int block) {
  return weight.data + (int64_t{tile} * weight.blocks + block) * weight.block_stride;
}

// The start of a tile's blocks [first, end), and their factors.
__device__ __forceinline__ void prefetch_piece(const WeightView& weight, int tile, int first, int end, int most_bytes) {
  if (tile < 0) return;
  prefetch_run(block_at(weight, tile, first), min((end - first) * weight.block_stride, most_bytes));
  if (weight.group_scales != nullptr) {
    const std::byte* records = record_at(weight, tile, first * kBlockCols);
    prefetch_run(records, record_at(weight, tile, end * kBlockCols - 1) - records + weight.record_bytes);
  }
  if (weight.scales != nullptr) prefetch(weight.scales + first_row_of(tile, lane_id()));
}

__device__ void prefetch_runs(const VectorJobs& jobs, const VectorItem* items) {
  each_share(jobs, [&](const VectorJob& job, const JobShare& own, int warp) {
    const WeightView& weight = job.product.weight;
    const int first = warp * own.run;
    const int item = first / job.parts;
    const int blocks = blocks_in_unit(weight.type, job.usual);
    const int block = (first - item * job.parts) * blocks;
    if (item < own.count)
      prefetch_piece(weight, items[own.item + item].tile, block, min(weight.blocks, block + own.run * blocks), jobs.ahead);
  });
}

__device__ Floats<8> updated_stream(const MixNorm& norm, int64_t index) {
  Floats<8> values = load<8>(norm.streams.data, DType::f32, index);
  if (norm.update.data != nullptr) add_scaled(values, 1, load<8>(norm.update.data, DType::bf16, index));
  return values;
}

// A norm's factor waits until the sums are made. Each warp leaves its part of the squares.
__device__ void stage_inputs(const VectorJobs& jobs, std::byte* memory, float (*squares)[kVectorWarps]) {
  const MixNorm& norm = jobs.norm;
#pragma unroll 1
  for (int index = 0; index < jobs.count; ++index) {
    const VectorJob& job = jobs.at[index];
    const Rows& input = job.product.input;
    const int chunks = job.staged_stride / 16;
    if (norm.streams.data == nullptr) {
      for (int i = threadIdx.x; i < job.staged_rows * chunks; i += kVectorThreads) {
        const int col = i % chunks * 8;
        const int64_t row = blockIdx.y * job.staged_rows + i / chunks;
        copy_chunk(shared_address(memory) + job.staged_at + 16 * i,
                   static_cast<const __nv_bfloat16*>(input.data) + row * input.cols + min(col, input.cols - 8),
                   col < input.cols);
      }
      continue;
    }
#pragma unroll 1
    for (int row = 0; row < job.staged_rows; ++row) {
      float sum = 0;
      for (int col = 8 * threadIdx.x; col < 8 * chunks; col += 8 * kVectorThreads) {
        Floats<8> values{};
        if (col < input.cols) {
          values = updated_stream(norm, row * input.cols + col);
          sum = dot(values, values, sum);
          values = values * load<8>(norm.norm_weight, col);
        }
        store(memory + job.staged_at + row * job.staged_stride, DType::bf16, col, values);
      }
      squares[row][warp_id()] = sum_over_lanes<32>(sum);
    }
  }
  commit_copies();
  await_copies<0>();
}

__device__ float norm_factor(const MixNorm& norm, const float* squares) {
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kVectorWarps; ++warp) sum += squares[warp];
  return rsqrtf(__fdividef(sum, norm.output.cols) + norm.epsilon);
}

// Writes what the norm would have by itself, once all other blocks have read the streams.
__device__ void complete_norm(const VectorJobs& jobs, const float (*squares)[kVectorWarps]) {
  const MixNorm& norm = jobs.norm;
  if (threadIdx.x == 0) {
    while (atomicCAS(jobs.readers, gridDim.x - 1, 0) != gridDim.x - 1) __nanosleep(40);
  }
  __syncthreads();
  const int cols = norm.output.cols;
  for (int index = 8 * threadIdx.x; index < jobs.rows * cols; index += 8 * kVectorThreads) {
    const Floats<8> values = updated_stream(norm, index);
    const Floats<8> unit = values * norm_factor(norm, squares[index / cols]);
    store(norm.streams.data, DType::f32, index, values);
    if (norm.unit.data != nullptr) store(norm.unit.data, DType::bf16, index, unit);
    store(norm.output.data, DType::bf16, index, unit * load<8>(norm.norm_weight, index % cols));
  }
}

template <typename Reader, bool kUsual>
__device__ __forceinline__ void run_units(const VectorJobs& jobs, const VectorJob& job, const JobShare& own, int warp,
                                          std::byte* memory) {
  constexpr int kBlocks = blocks_in_unit(Reader::kType, kUsual);
  WeightView weight = job.product.weight;
  if constexpr (kUsual) weight.describe_factors(usual_layout(Reader::kType, Reader::kAffine));
  const int unit_bytes = kBlocks * Reader::stride(weight);
  const int first = warp * own.run;
  int index = first / job.parts;
  int block = (first - index * job.parts) * kBlocks;
#pragma unroll 1
  for (int left = min(own.run, own.count * job.parts - first) * kBlocks; left > 0; ++index, block = 0) {
    const VectorItem* item = reinterpret_cast<const VectorItem*>(memory + jobs.items_at) + own.item + index;
    const int tile = item->tile;
    const int end = min(weight.blocks, block + left);
    left -= end - block;
    if (left > 0) prefetch_piece(job.product.weight, item[1].tile, 0, min(weight.blocks, left), jobs.ahead);
    const uint32_t row = shared_address(memory) + item->input + block * kStagedBlockBytes;
    StagedInput input(row, row + (jobs.rows - 1) * job.staged_stride, shared_address(memory));
    const std::byte* data = block_at(weight, tile, block);
    const std::byte* records = record_at(weight, tile, 0);
    const float2 row_scales = row_scales_at(weight, max(tile, 0), lane_id());
    float sums[4] = {};
#pragma unroll 1
    for (; tile >= 0 && block < end; block += kBlocks, data += unit_bytes, input.advance(kBlocks)) {
      if (const int rest = (end - block) * Reader::stride(weight) - jobs.ahead; rest > 0)
        prefetch_run(data + jobs.ahead, min(rest, unit_bytes));
      add_unit<Reader, kUsual>(weight, data, records, block, input, sums);
    }
    const float sum = sum_of_steps(sums, row_scales) * item->share;
    float* target = reinterpret_cast<float*>(memory + jobs.sums_at) + own.sum_of(index, warp) * kVectorRows * kTileRows;
    target[lane_id() % 2 * kTileRows + lane_id() / 2] = sum;
  }
}

__device__ __forceinline__ void run_share(const VectorJobs& jobs, const VectorJob& job, const JobShare& own, int warp,
                                          std::byte* memory) {
  with_fragment(job.product.weight, [&](auto tag) {
    using Reader = typename decltype(tag)::type;
    if constexpr (has_usual_layout(Reader::kType, Reader::kAffine)) {
      if (job.usual) return run_units<Reader, true>(jobs, job, own, warp, memory);
    }
    run_units<Reader, false>(jobs, job, own, warp, memory);
  });
}

// Adds the warps' sums for one pair of an item's outputs.
__device__ void add_item(const VectorJob& job, const JobShare& own, int item, const float2* sums, float2& total) {
  for (int warp = item * job.parts / own.run; warp * own.run < (item + 1) * job.parts; ++warp) {
    const float2 part = sums[own.sum_of(item, warp) * kVectorRows * 8];
    total = {total.x + part.x, total.y + part.y};
  }
}

__device__ void store_items(const VectorJobs& jobs, const VectorItem* items, const float2* sums,
                            const float (*squares)[kVectorWarps]) {
  const int pairs = 8 * jobs.rows;
  each_share(jobs, [&](const VectorJob& job, const JobShare& own, int) {
    for (int i = threadIdx.x; i < own.count * pairs; i += kVectorThreads) {
      const int item = own.first + i / pairs;
      const int side = i % pairs / 8;
      const int row = blockIdx.y * job.chosen + item % job.chosen + side;
      const int tile = items[own.item + i / pairs].tile;
      if (row >= job.product.output.rows) continue;
      float2 total{0, 0};
      add_item(job, own, i / pairs, sums + i % pairs, total);
      const float factor = jobs.norm.streams.data != nullptr ? norm_factor(jobs.norm, squares[side]) : 1;
      store_pair(job.product, row, first_row_of(item / job.chosen, i % 8 * 4), {total.x * factor, total.y * factor},
                 job.product.bias != nullptr ? max(tile, 0) / job.product.weight.tiles : 0);
    }
  });
}

// A warp takes a tile, and each quarter of it every fourth choice.
__device__ void store_joined(const VectorJobs& jobs, const VectorItem* items, const float2* sums) {
  const Multiplication& product = jobs.at[0].product;
  const int pair = lane_id() % 8;
  for (int tile = warp_id(); tile < min(jobs.share, product.weight.tiles - blockIdx.x * jobs.share); tile += kVectorWarps) {
    const int first = first_row_of(blockIdx.x * jobs.share + tile, 4 * pair);
    float2 total{0, 0};
    each_share(jobs, [&](const VectorJob& job, const JobShare& own, int) {
      for (int index = tile * job.chosen + lane_id() / 8; index < (tile + 1) * job.chosen; index += 4) {
        add_item(job, own, index, sums + pair, total);
        const VectorItem item = items[own.item + index];
        if (job.product.bias == nullptr || item.tile < 0 || first >= product.output.cols) continue;
        const float* bias = job.product.bias + item.tile / product.weight.tiles * product.output.cols + first;
        total = {total.x + item.share * bias[0], total.y + item.share * bias[1]};
      }
    });
#pragma unroll
    for (int step = 8; step < 32; step *= 2)
      total = {total.x + __shfl_xor_sync(kAllLanes, total.x, step), total.y + __shfl_xor_sync(kAllLanes, total.y, step)};
    const Rows& output = product.output;
    if (const int col = first + lane_id() / 8; lane_id() < 16 && col < output.cols)
      store(output.data, output.type, int64_t{blockIdx.y} * output.cols + col, lane_id() < 8 ? total.x : total.y);
  }
}

__global__ void __launch_bounds__(kVectorThreads, 2) vector_kernel(const __grid_constant__ VectorJobs jobs) {
  extern __shared__ __align__(128) std::byte vector_memory[];
  __shared__ float squares[kVectorRows][kVectorWarps];
  auto* items = reinterpret_cast<VectorItem*>(vector_memory + jobs.items_at);
  const bool norms = jobs.norm.streams.data != nullptr;
  if (threadIdx.x < kZeroBytes / 16) reinterpret_cast<uint4*>(vector_memory)[threadIdx.x] = {};
  if (norms && blockIdx.x == 0 && warp_id() == 0) prefetch_run(jobs.norm.norm_weight, 4 * jobs.norm.output.cols);
  if (jobs.late) await_inputs();
  // Otherwise any choice of experts is two kernels old. It is complete, since the kernel between has awaited it.
  list_items(jobs, items);
  __syncthreads();
  prefetch_runs(jobs, items);
  if (!jobs.late) await_inputs();
  stage_inputs(jobs, vector_memory, squares);
  __syncthreads();
  if (norms && blockIdx.x == gridDim.x - 1) return complete_norm(jobs, squares);
  if (norms && threadIdx.x == 0) atomicAdd(jobs.readers, 1);

  each_share(jobs, [&](const VectorJob& job, const JobShare& own, int warp) { run_share(jobs, job, own, warp, vector_memory); });
  __syncthreads();
  const auto* sums = reinterpret_cast<const float2*>(vector_memory + jobs.sums_at);
  jobs.joined ? store_joined(jobs, items, sums) : store_items(jobs, items, sums, squares);
}

int knob(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

// Lays out shared memory and divides the work. No blocks if the inputs leave no room.
Grid plan_launch(const Context& context, VectorJobs& jobs, int block_rows) {
  int items = 0;
  int share_items = 0;  // for each of `share`
  int64_t bytes = 0;
  jobs.items_at = kZeroBytes;
  for (VectorJob& job : std::span(jobs.at, jobs.count)) {
    const WeightView& weight = job.product.weight;
    job.usual = is_usual(weight);
    job.parts = weight.blocks / blocks_in_unit(weight.type, job.usual);
    bytes += int64_t{weight.tiles} * job.chosen * weight.blocks * weight.block_stride;
    job.first_item = std::exchange(items, items + weight.tiles * job.chosen);
    // Two rows fall in different banks.
    job.staged_stride = round_up(ceil_div(weight.cols, kBlockCols), 2) * kStagedBlockBytes + 64;
    job.staged_at = job.staged_rows > 0 ? jobs.items_at : jobs.at[0].staged_at;
    jobs.items_at += round_up(job.staged_rows * job.staged_stride, 128);
    share_items = jobs.joined ? share_items + job.chosen : 1;
  }
  constexpr int kSumBytes = kVectorRows * kTileRows * sizeof(float);
  const int warps_bytes = jobs.count * kVectorWarps * kSumBytes;
  const int room = std::min(kMostVectorBytes, context.shared_bytes) - 1024 - jobs.items_at - warps_bytes;
  const int most = room / (share_items * (kSumBytes + static_cast<int>(sizeof(VectorItem))));
  if (most < 1) return {dim3(0)};
  const int work = jobs.joined ? jobs.at[0].product.weight.tiles : items;
  const int extra = jobs.norm.streams ? 1 : 0;
  // A long product gains more from twice the warps than from the next one's early start.
  const bool is_long = bytes * block_rows > int64_t{knob("HL", 150)} << 20;
  const int wave = std::max(1, ((is_long ? 2 : 1) * context.sm_count - extra) / block_rows);
  jobs.share = ceil_div(work, wave * ceil_div(work, wave * most));
  jobs.sums_at = jobs.items_at + round_up<int>(jobs.share * share_items * sizeof(VectorItem), 16);
  jobs.ahead = knob("HA", 4096) / (is_long ? 2 : 1);
  return {dim3(ceil_div(work, jobs.share) + extra, block_rows), kVectorThreads,
          jobs.sums_at + jobs.share * share_items * kSumBytes + warps_bytes};
}

void launch_vectors(Context& context, Grid grid, const VectorJobs& jobs) {
  // A multiprocessor must be idle to divide its memory anew.
  check(cudaFuncSetAttribute(vector_kernel, cudaFuncAttributePreferredSharedMemoryCarveout, knob("HV", 55)));
  launch(context, vector_kernel, grid, jobs);
}

}  // namespace

bool multiply_vectors(Context& context, std::span<const Multiplication> products, const MixNorm* norm) {
  if (products.size() > kMostProductsInLaunch) return false;
  VectorJobs jobs{.norm = norm != nullptr ? *norm : MixNorm(), .readers = context.counters()};
  for (const Multiplication& product : products) {
    jobs.at[jobs.count++] = {product};
    jobs.rows = std::max(jobs.rows, product.output.rows);
  }
  if (norm != nullptr) jobs.rows = norm->output.rows;
  if (jobs.rows > kVectorRows) return false;
  jobs.at[0].staged_rows = jobs.rows;
  const Grid grid = plan_launch(context, jobs, 1);
  launch_vectors(context, grid, jobs);
  return grid.blocks.x > 0;
}

bool feed_forward_vectors(Context& context, const FeedForward& op, Rows dense_hidden, Rows expert_hidden) {
  const auto packed = [](const GatedWeights& weights) {
    return !weights || (view_of(weights.gate_up).packed && view_of(weights.down).packed);
  };
  // Rows that choose the same expert each read it, if mostly from L2. Many choices are better sorted by expert.
  const int most_choices = knob("HC", std::max(op.experts.down->shape().count, 4 * op.chosen));
  if (!packed(op.dense) || !packed(op.experts) || op.input.rows > kThinRows || op.input.rows * op.chosen > most_choices)
    return false;
  VectorJobs first{.count = 1, .late = true};
  VectorJobs second{.count = 1, .joined = true};
  first.at[0] = {.product = {view_of(op.experts.gate_up), op.input, expert_hidden, op.experts.gate_up_bias, op.activation},
                 .experts = op.chosen_experts,
                 .chosen = op.chosen,
                 .staged_rows = 1};
  second.at[0] = {.product = {view_of(op.experts.down), expert_hidden, op.output, op.experts.down_bias},
                  .experts = op.chosen_experts,
                  .shares = op.chosen_weights,
                  .chosen = op.chosen,
                  .staged_rows = op.chosen};
  if (op.dense) {
    first.at[first.count++] = {{view_of(op.dense.gate_up), op.input, dense_hidden, nullptr, op.activation}};
    second.at[second.count++] = {
        .product = {view_of(op.dense.down), dense_hidden}, .shares = op.dense_gates, .staged_rows = 1};
  }
  const Grid first_grid = plan_launch(context, first, op.input.rows);
  const Grid second_grid = plan_launch(context, second, op.input.rows);
  if (first_grid.blocks.x == 0 || second_grid.blocks.x == 0) return false;
  launch_vectors(context, first_grid, first);
  launch_vectors(context, second_grid, second);
  return true;
}

}  // namespace hysparse::cuda
