// The portable 2:4 kernel for many rows, and the choice between it and Hopper's. Each warp has a strip, whose
// units go straight to registers, one turn ahead.
#include "backend/cuda/sparse/units.cuh"

namespace hysparse::cuda {
namespace {

constexpr int kInputSlots = 3;
constexpr int kSlotRowBytes = 2 * kUnitCols + 16;
constexpr int kSlotBytes = kPortableBatchRows * kSlotRowBytes;

template <DType kType>
__global__ void __launch_bounds__(32 * kPanelStrips, 1)
    multiply_unit_panel(const __grid_constant__ TiledProduct tiled, const std::byte* units) {
  extern __shared__ __align__(16) std::byte slots[];
  const Multiplication& product = tiled.product;
  const Item item = item_at(tiled, blockIdx.x, batch_count(product, kPortableBatchRows), kPortableBatchRows);
  const int64_t tile_bytes = int64_t{product.weight.blocks} * unit_bytes(kType);
  const std::byte* strip =
      units + min(item.panel * kPanelTiles + 2 * warp_id(), product.weight.tiles - 2) * tile_bytes;
  UnitOperands<kType> upcoming[2];
  const auto load_operands = [&](int unit) {
    upcoming[0].load(strip + unit * unit_bytes(kType));
    upcoming[1].load(strip + unit * unit_bytes(kType) + tile_bytes);
  };
  const auto slot_of = [&](int unit) { return shared_address(slots) + unit % kInputSlots * kSlotBytes; };
  const auto copy_inputs = [&](int unit) {
    const int col = threadIdx.x % 8 * 8;
    for (int row = threadIdx.x / 8; unit < item.end_block && row < item.batch.rows; row += blockDim.x / 8) {
      copy_chunk(slot_of(unit) + row * kSlotRowBytes + 2 * col,
                 static_cast<const __nv_bfloat16*>(product.input.data) +
                     int64_t{item.batch.first + row} * product.input.cols + unit * kUnitCols + col);
    }
    commit_copies();
  };

  load_operands(item.first_block);
  await_inputs();
  for (int ahead = 0; ahead < kInputSlots - 1; ++ahead) copy_inputs(item.first_block + ahead);
  float sums[2][kPortableBatchRows / 2] = {};
#pragma unroll 1
  for (int unit = item.first_block; unit < item.end_block; ++unit) {
    const UnitOperands<kType> present[2] = {upcoming[0], upcoming[1]};
    await_copies<kInputSlots - 2>();
    __syncthreads();
    copy_inputs(unit + kInputSlots - 1);
    load_operands(min(unit + 1, item.end_block - 1));
#pragma unroll
    for (int row = 0; row < kPortableBatchRows; row += 8) {
      if (row % 32 == 0 && row >= item.batch.rows) break;
      const UnitInputs inputs(slot_of(unit) + (row + lane_id() % 8) * kSlotRowBytes + lane_id() / 8 * 16);
      present[0].multiply_add(sums[0] + row / 2, inputs);
      present[1].multiply_add(sums[1] + row / 2, inputs);
    }
  }
  store_strip(product, item, warp_id(), sums);
}

}  // namespace

void multiply_units_tiled(Context& context, const SparseMultiplication& sparse) {
  multiply_tiled(context, sparse.product, [&](Context&, const TiledProduct& tiled, int items) {
    if (context.hopper) return launch_hopper_units(context, sparse.weight, tiled, items);
    launch(context,
           sparse.weight.layout.format.type == DType::int4 ? multiply_unit_panel<DType::int4>
                                                           : multiply_unit_panel<DType::bf16>,
           {dim3(items), 32 * kPanelStrips, kInputSlots * kSlotBytes}, tiled, sparse.weight.data);
  });
}

}  // namespace hysparse::cuda
