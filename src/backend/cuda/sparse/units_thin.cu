// 2:4 products of a few rows on the sparse tensor cores. A block of threads takes one tile.
// Its warps share the columns, and each streams its units and inputs through a ring of its own.
#include <algorithm>

#include "backend/cuda/products/outputs.cuh"
#include "backend/cuda/products/warp_task.cuh"
#include "backend/cuda/sparse/units.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kUnitJobs = 4;
constexpr int kUnitWarps = 16;
constexpr int kUnitStages = 3;

// The units in a stage. Its rows of inputs follow them, padded to fall in different banks.
constexpr int units_in_stage(DType type) { return type == DType::int4 ? 4 : 2; }
constexpr int unit_row_bytes(DType type) { return units_in_stage(type) * 2 * kUnitCols + 16; }
constexpr int unit_stage_bytes(DType type, int rows) {
  return units_in_stage(type) * unit_bytes(type) + rows * unit_row_bytes(type);
}

struct UnitJobs {
  SparseMultiplication at[kUnitJobs];
  int ends[kUnitJobs] = {};  // of each one's blocks of threads
  int stage_bytes = 0;
};

struct UnitWarpTask {
  const std::byte* weights;
  const std::byte* inputs;
  int input_stride;
  int units;
  int rows;
};

template <DType kType>
__device__ __forceinline__ void stream_units(const UnitWarpTask& task, std::byte* ring, int stage_bytes,
                                             float (&sums)[4]) {
  constexpr int kTurn = units_in_stage(kType);
  constexpr int kInputs = kTurn * unit_bytes(kType);
  constexpr int kRowBytes = unit_row_bytes(kType);
  constexpr int kRowLanes = 8 * kTurn;
  const int lane = lane_id();
  const uint32_t base = shared_address(ring);
  const auto fetch_weights = [&](int unit, int offset) {
    const int bytes = min(kTurn, task.units - unit) * unit_bytes(kType) - 16 * lane;
    const std::byte* source = task.weights + unit * unit_bytes(kType) + 16 * lane;
#pragma unroll
    for (int piece = 0; piece < kInputs; piece += kPieceBytes) {
      if (piece < bytes) copy_chunk(base + offset + 16 * lane + piece, source + piece);
    }
  };
  const auto fetch_inputs = [&](int unit, int offset) {
    const int at = lane % kRowLanes * 16;
    const int rows = unit + lane % kRowLanes / 8 < task.units ? task.rows : 0;
#pragma unroll 1
    for (int row = lane / kRowLanes; row < rows; row += 32 / kRowLanes) {
      copy_common_chunk(base + offset + kInputs + row * kRowBytes + at,
                        task.inputs + (row * task.input_stride + unit * 2 * kUnitCols + at), true);
    }
    commit_copies();
  };

#pragma unroll 1
  for (int stage = 0; stage < kUnitStages; ++stage) fetch_weights(stage * kTurn, stage * stage_bytes);
  await_inputs();
#pragma unroll 1
  for (int stage = 0; stage < kUnitStages; ++stage) fetch_inputs(stage * kTurn, stage * stage_bytes);

  const uint32_t own_inputs = base + kInputs + min(lane % 8, task.rows - 1) * kRowBytes + lane / 8 * 16;
#pragma unroll 1
  for (int unit = 0, offset = 0; unit < task.units; unit += kTurn) {
    await_copies<kUnitStages - 1>();
    __syncwarp();
#pragma unroll
    for (int part = 0; part < kTurn; ++part) {
      if (unit + part >= task.units) break;
      UnitOperands<kType> operands;
      operands.load(ring + offset + part * unit_bytes(kType));
      operands.multiply_add(sums, UnitInputs(own_inputs + offset + part * 2 * kUnitCols));
    }
    __syncwarp();
    fetch_weights(unit + kUnitStages * kTurn, offset);
    fetch_inputs(unit + kUnitStages * kTurn, offset);
    offset = offset == (kUnitStages - 1) * stage_bytes ? 0 : offset + stage_bytes;
  }
}

template <DType kType>
__global__ void __launch_bounds__(32 * kUnitWarps, 2)
    multiply_unit_tile(const __grid_constant__ UnitJobs jobs) {
  extern __shared__ __align__(16) std::byte rings[];
  int which = 0;
  while (blockIdx.x >= jobs.ends[which]) ++which;
  const SparseView& weight = jobs.at[which].weight;
  const Multiplication& product = jobs.at[which].product;
  const int tile = blockIdx.x - (which > 0 ? jobs.ends[which - 1] : 0);
  const int first_unit = weight.units() * warp_id() / warp_count();
  const UnitWarpTask task{weight.data + (int64_t{tile} * weight.units() + first_unit) * unit_bytes(kType),
                          static_cast<const std::byte*>(product.input.data) + 2 * first_unit * kUnitCols,
                          2 * product.input.cols,
                          weight.units() * (warp_id() + 1) / warp_count() - first_unit, product.output.rows};
  const int ring_bytes = kUnitStages * jobs.stage_bytes;
  std::byte* ring = rings + warp_id() * ring_bytes;
  float sums[4] = {};
  stream_units<kType>(task, ring, jobs.stage_bytes, sums);
  float2* pairs = reinterpret_cast<float2*>(ring) + lane_id() % 4 * 16 + lane_id() / 4;
  pairs[0] = {sums[0], sums[2]};
  pairs[8] = {sums[1], sums[3]};
  __syncthreads();
  for (int i = threadIdx.x; i < 8 * task.rows; i += blockDim.x)
    store_pair(product, i / 8, first_row_of(tile, i % 8 * 4), sum_warp_tasks(rings, ring_bytes, i));
}

template <DType kType>
void launch_unit_jobs(Context& context, std::span<const SparseMultiplication> list) {
  int rows = 0;
  for (const SparseMultiplication& job : list) rows = std::max(rows, job.product.output.rows);
  UnitJobs jobs{.stage_bytes = unit_stage_bytes(kType, rows)};
  int blocks = 0;
  for (size_t i = 0; i < list.size(); ++i) {
    blocks += list[i].product.weight.tiles;
    jobs.at[i] = list[i];
    jobs.ends[i] = blocks;
  }
  // As many warps as lets every block start at once, or else short blocks.
  const int ring_bytes = kUnitStages * jobs.stage_bytes;
  const int fitting = std::min(context.shared_bytes / (ring_bytes + 512), 2 * kUnitWarps);
  const int resident = fitting / ceil_div(blocks, context.sm_count);
  const int warps =
      std::min({resident > 0 ? resident : 4, kUnitWarps, fitting, ceil_div(list[0].weight.units(), 2)});
  launch(context, multiply_unit_tile<kType>, {dim3(blocks), 32 * warps, warps * ring_bytes}, jobs);
}

}  // namespace

void multiply_units_thin(Context& context, std::span<const SparseMultiplication> products) {
  for (size_t first = 0; first < products.size(); first += kUnitJobs) {
    const auto list = products.subspan(first, std::min<size_t>(kUnitJobs, products.size() - first));
    if (list[0].weight.layout.format.type == DType::int4) {
      launch_unit_jobs<DType::int4>(context, list);
    } else {
      launch_unit_jobs<DType::bf16>(context, list);
    }
  }
}

}  // namespace hysparse::cuda
