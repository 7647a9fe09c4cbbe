// Reading rows back out of weights: for embeddings, and for cuBLAS.
#include "backend/cuda/products/affine.cuh"

namespace hysparse::cuda {
namespace {

__device__ float packed_element(const WeightView& weight, int row, int col) {
  const int bits = bits_of(weight.type);
  const int tile = row / kStripRows * 2 + row / 2 % 2;
  const int lane = row % kStripRows / 4 * 4 + col / 2 % 4;
  const int pair = col % kBlockCols / 8 * 2 + row % 2;
  const std::byte* block =
      weight.data + (int64_t{tile} * weight.blocks + col / kBlockCols) * weight.block_stride;
  const auto* words = reinterpret_cast<const uint32_t*>(block);
  const int2 low = place_of(weight.type, pair, col % 2);
  uint32_t code =
      words[low.x / 4 * kPieceBytes / 4 + 4 * lane + low.x % 4] >> low.y & ((1 << (bits - bits % 4)) - 1);
  if (const int2 high = high_place_of(weight.type, pair, col % 2); bits % 4 != 0)
    code |= (words[kPieceBytes / 4 + bits % 4 * lane + high.x] >> high.y & ((1 << bits % 4) - 1)) << 4;
  Affine factors{{1, 1}, {0, 0}};
  if (weight.affine) {
    factors = StoredAffine::load(weight, block + block_bytes(weight.type), record_at(weight, tile, col),
                                 lane / 4, pair / 4)
                  .widen(weight, has_table(weight.type));
  } else if (weight.group_scales != nullptr) {
    factors.scale = unpack_pair(group_scales_at(weight, tile, col)[lane / 4]);
  }
  const float value = value_of(weight.type, code);
  return (row % 2 == 0 ? value * factors.scale.x + factors.offset.x
                       : value * factors.scale.y + factors.offset.y) *
         (weight.scales != nullptr ? weight.scales[row] : 1);
}

__global__ void look_up(WeightView table, Embed op) {
  await_inputs();
  const int64_t row = thread_id() / table.cols;
  const int col = thread_id() % table.cols;
  if (row >= op.streams.rows) return;
  const Token token = op.tokens[row];
  const float value = table.packed ? packed_element(table, token, col) : plain_element(table, token, col);
  for (int at = col; at < op.streams.cols; at += table.cols)
    static_cast<float*>(op.streams.data)[row * op.streams.cols + at] = value * op.scale;
}

constexpr int kUnpackWarps = 8;

// Each warp takes a block, and turns it into rows in shared memory.
__global__ void unpack_blocks(WeightView weight, void* target) {
  __shared__ __align__(16) float staged[kUnpackWarps][kTileRows][kBlockCols + 8];
  await_inputs();
  const int64_t index = thread_id() / 32;
  const int tile = index / weight.blocks;
  const int block = index % weight.blocks;
  if (tile >= weight.tiles) return;
  auto& rows = staged[warp_id()];
  const bool grouped = weight.group_scales != nullptr;
  const float2 scales = row_scales_at(weight, tile, lane_id());
  with_fragment(weight, [&](auto tag) {
    typename decltype(tag)::type fragment;
    const std::byte* own = weight.data + index * weight.block_stride;
    fragment.load(own);
    if (grouped) fragment.load_scales(weight, own, tile, block);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t left[4];
      fragment.decode(weight, step, grouped, left);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair(left[i]);
        const float scale = i % 2 == 0 ? scales.x : scales.y;
        *reinterpret_cast<float2*>(
            &rows[i % 2 * 8 + lane_id() / 4][16 * step + i / 2 * 8 + lane_id() % 4 * 2]) = {pair.x * scale,
                                                                                            pair.y * scale};
      }
    }
  });
  __syncwarp();
  const int col = lane_id() % 8 * 8;
  for (int i = lane_id() / 8; i < kTileRows; i += 4) {
    const int64_t row = first_row_of(tile, i % 8 * 4) + i / 8;
    if (row < weight.rows && block * kBlockCols + col < weight.cols)
      store(target, DType::bf16, row * weight.cols + block * kBlockCols + col, load<8>(rows[i], col));
  }
}

}  // namespace

void unpack(Context& context, const WeightView& weight, void* target) {
  launch(context, unpack_blocks, grid_for(int64_t{32} * weight.tiles * weight.blocks, 32 * kUnpackWarps),
         weight, target);
}

void embed(Context& context, const Embed& op) {
  const WeightView& table = view_of(op.table);
  launch(context, look_up, grid_for(int64_t{op.streams.rows} * table.cols), table, op);
}

}  // namespace hysparse::cuda
