// 2:4 products of many rows on Hopper. A block stays on each multiprocessor: one warpgroup fills a ring of
// stages, and two take turns at the sparse tensor cores, each loading its operands while the other's products
// run.
#include <algorithm>

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/sparse/units.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kWarpgroup = 128;
constexpr int kHalfBatch = kHopperBatchRows / 2;
constexpr int kSwizzleSpan = 1024;
constexpr int kUnitRowBytes = 2 * kUnitCols;

// A stage holds a batch's inputs, swizzled, and then a unit of each tile. The barriers follow the last stage.
template <DType kType>
struct UnitRing {
  static constexpr int kUnits = kHopperBatchRows * kUnitRowBytes;
  static constexpr int kStride = round_up(kUnits + kPanelTiles * unit_bytes(kType), kSwizzleSpan);
  static constexpr int kLength = (224 << 10) / kStride;
  static constexpr int kBytes = kLength * (kStride + 16) + kSwizzleSpan;

  std::byte* memory;
  uint32_t turn = 0;

  __device__ uint32_t lap() const { return turn / kLength; }
  __device__ std::byte* stage() const { return memory + turn % kLength * kStride; }
  __device__ attention::Barrier full() const {
    return {shared_address(memory) + kLength * kStride + turn % kLength * 16};
  }
  __device__ attention::Barrier free() const { return {full().address + 8}; }
};

#define HYSPARSE_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define HYSPARSE_TWENTY(i) \
  HYSPARSE_FOUR(i), HYSPARSE_FOUR(i + 4), HYSPARSE_FOUR(i + 8), HYSPARSE_FOUR(i + 12), HYSPARSE_FOUR(i + 16)

// sums[0..44] += left[64, 32] * right[88, 32] transposed
template <int kStep, DType kType>
__device__ __forceinline__ void multiply_half_batch(float* sums, const UnitOperands<kType>& operands,
                                                    uint64_t right) {
  const uint32_t* left = operands.left[kStep];
  asm volatile(
      "wgmma.mma_async.sp.sync.aligned.m64n88k32.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, "
      "%11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, "
      "%31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43}, {%44, %45, %46, %47}, %48, %49, "
      "%50, 1, 1, 1, 0;"
      : HYSPARSE_TWENTY(0), HYSPARSE_TWENTY(20), HYSPARSE_FOUR(40)
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(operands.places), "n"(kStep));
}

#undef HYSPARSE_FOUR
#undef HYSPARSE_TWENTY

// Eight threads copy each sixteenth row of the inputs, and each warp a quarter of the units.
template <DType kType>
__device__ __forceinline__ void fill_stages(const Multiplication& product, const std::byte* units,
                                            const Item& item, UnitRing<kType>& ring) {
  constexpr int kWarpUnits = kPanelTiles * 32 / kWarpgroup;
  const int row = threadIdx.x / 8;
  const int64_t row_bytes = 2 * product.input.cols;
  const std::byte* inputs = static_cast<const std::byte*>(product.input.data) +
                            (item.batch.first + row) * row_bytes + threadIdx.x % 8 * 16;
  const uint32_t swizzled = row * kUnitRowBytes + (threadIdx.x ^ row) % 8 * 16;
  const int first_tile = __shfl_sync(kAllLanes, warp_id() * kWarpUnits, 0);
#pragma unroll 1
  for (int unit = item.first_block; unit < item.end_block; ++unit, ++ring.turn) {
    const uint32_t stage = shared_address(ring.stage());
    ring.free().await(ring.lap() - 1);
    if (attention::elected()) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(ring.full().address),
                   "n"(kWarpUnits * unit_bytes(kType))
                   : "memory");
#pragma unroll
      for (int i = 0; i < kWarpUnits; ++i) {
        const int64_t tile = min(item.panel * kPanelTiles + first_tile + i, product.weight.tiles - 1);
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                stage + ring.kUnits + (first_tile + i) * unit_bytes(kType)),
            "l"(units + (tile * product.weight.blocks + unit) * unit_bytes(kType)), "n"(unit_bytes(kType)),
            "r"(ring.full().address)
            : "memory");
      }
    }
    const std::byte* source = inputs + unit * kUnitRowBytes;
#pragma unroll
    for (int first = 0; first < kHopperBatchRows; first += 16, source += 16 * row_bytes) {
      if (first + row < item.batch.rows) copy_chunk(stage + swizzled + first * kUnitRowBytes, source);
    }
    ring.full().arrive_after_copies();
  }
}

template <int kHalves, DType kType>
__device__ __forceinline__ void drain_stages(const Multiplication& product, const Item& item,
                                             UnitRing<kType>& ring) {
  const int strip = warp_id() - kWarpgroup / 32;
  float sums[2][kHalves * kHalfBatch / 2] = {};
#pragma unroll 1
  for (int unit = item.first_block; unit < item.end_block; ++unit, ++ring.turn) {
    ring.full().await(ring.lap());
    const attention::Operand inputs(shared_address(ring.stage()), 16);
    UnitOperands<kType> operands[2];
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      operands[tile].load(ring.stage() + ring.kUnits + (2 * strip + tile) * unit_bytes(kType));
#pragma unroll
      for (int i = 0; i < 8; ++i) asm volatile("" : "+r"(operands[tile].left[i / 4][i % 4])::"memory");
#pragma unroll
      for (float& sum : sums[tile]) asm volatile("" : "+f"(sum)::"memory");
    }
    attention::begin_products();
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      multiply_half_batch<0>(sums[i % 2] + i / 2 * kHalfBatch / 2, operands[i % 2],
                             inputs.at(i / 2 * kHalfBatch * kUnitRowBytes));
    }
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      multiply_half_batch<1>(sums[i % 2] + i / 2 * kHalfBatch / 2, operands[i % 2],
                             inputs.at(i / 2 * kHalfBatch * kUnitRowBytes + kUnitRowBytes / 2));
    }
    attention::commit_products();
    attention::await_products<0>(sums[0]);
    attention::await_products<0>(sums[1]);
    ring.free().arrive_for_warp();
  }
  store_strip(product, item, strip, sums);
}

template <DType kType>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    multiply_unit_panels(const __grid_constant__ TiledProduct tiled, const std::byte* units, int items) {
  extern __shared__ __align__(16) std::byte memory[];
  UnitRing<kType> ring{memory + -shared_address(memory) % kSwizzleSpan};
  if (threadIdx.x < ring.kLength) {
    const UnitRing<kType> first_lap{ring.memory, threadIdx.x};
    first_lap.full().init(kWarpgroup + kWarpgroup / 32);
    first_lap.free().init(kPanelStrips);
    attention::publish_stores();
  }
  __syncthreads();
  await_inputs();
  const auto item_of = [&](int index) {
    return item_at(tiled, index, ceil_div(tiled.product.output.rows, kHopperBatchRows), kHopperBatchRows);
  };
  if (__shfl_sync(kAllLanes, threadIdx.x, 0) < kWarpgroup) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    for (int index = blockIdx.x; index < items; index += gridDim.x)
      fill_stages(tiled.product, units, item_of(index), ring);
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    for (int index = blockIdx.x; index < items; index += gridDim.x) {
      const Item item = item_of(index);
      if (__shfl_sync(kAllLanes, item.batch.rows, 0) > kHalfBatch) {
        drain_stages<2>(tiled.product, item, ring);
      } else {
        drain_stages<1>(tiled.product, item, ring);
      }
    }
  }
}

template <DType kType>
void launch_unit_panels(Context& context, const SparseView& weight, const TiledProduct& tiled, int items) {
  launch(context, multiply_unit_panels<kType>,
         {dim3(std::min(items, context.sm_count)), 3 * kWarpgroup, UnitRing<kType>::kBytes}, tiled,
         weight.data, items);
}

}  // namespace

void launch_hopper_units(Context& context, const SparseView& weight, const TiledProduct& tiled, int items) {
  if (weight.layout.format.type == DType::int4)
    return launch_unit_panels<DType::int4>(context, weight, tiled, items);
  launch_unit_panels<DType::bf16>(context, weight, tiled, items);
}

}  // namespace hysparse::cuda
