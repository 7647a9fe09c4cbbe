// Weights on the GPU. ../README.md draws the packed layout.
#pragma once

#include <memory>

#include "backend/cuda/context.h"
#include "backend/operations.h"
#include "base/codes.h"

namespace hysparse::cuda {

// A packed matrix consists of blocks. A tile is a row of blocks, and two tiles share a strip of rows.
constexpr int kTileRows = 16;
constexpr int kStripRows = 2 * kTileRows;
constexpr int kBlockCols = 64;

constexpr int block_bytes(DType type) { return kTileRows * kBlockCols * bits_of(type) / 8; }

// The blocks that the thin kernel takes at once. A tile has a multiple of them.
constexpr int blocks_in_turn(DType type) { return bits_of(type) < 8 ? 2 : 1; }

struct WeightView {
  std::byte* data = nullptr;
  // [row, group]. If packed, at most one for each row, which multiplies its sums.
  float* scales = nullptr;
  // If packed, and in under 8 bits or several groups: [tile, group] records. Unless `affine`, one has the
  // bf16 scales of each lane's two rows.
  std::byte* group_scales = nullptr;
  DType type = DType::f32;
  int rows = 0;  // of each matrix
  int cols = 0;
  int group = 0;
  int groups = 0;
  uint32_t group_reciprocal = 0;  // 2^32 / group
  int tiles = 0;
  int blocks = 0;       // of a tile
  bool packed = false;  // for the tensor cores; else it lies as in a Matrix
  bool gated = false;   // products see each gate row followed by its up row
  bool affine = false;  // see affine.cuh
  int block_stride = block_bytes(type);
  int record_bytes = 32;
  int subgroup = 0;
  Offsets offsets = Offsets::none;
  float lift = 0;          // the codes' centre, if offsets are added
  uint32_t table[8] = {};  // the low bytes of the levels in bf16, then the high ones
  // As in a Matrix, if not packed.
  float* plain_offsets = nullptr;
  int8_t* subscales = nullptr;
  int8_t* suboffsets = nullptr;

  // Sets what follows from how the format groups its factors.
  constexpr void describe_factors(const MatrixFormat& format) {
    const bool added = format.offsets == Offsets::added;
    group = format.group;
    group_reciprocal = group != 0 ? static_cast<uint32_t>(ceil_div(int64_t{1} << 32, group)) : 0;
    subgroup = format.subgroup;
    offsets = format.offsets;
    record_bytes = added ? 64 : offsets == Offsets::zero_points ? 48 : 32;
    lift = added ? static_cast<float>(centre_of(format.type)) : 0;
    if (subgroup != 0)
      block_stride = block_bytes(format.type) + (added ? 2 : 1) * kTileRows * kBlockCols / subgroup;
  }

  // Where the Matrix has the row that products see as `row`.
  constexpr int source_row(int row) const { return gated ? row % 2 * (rows / 2) + row / 2 : row; }
  constexpr int padded_rows() const { return tiles * kTileRows; }
};

const WeightView& view_of(const Weight* weight);

// With bf16 activations, weights in f32 and f16 are rounded to bf16, and scales in f32 to 16 bits.
std::unique_ptr<Weight> prepare_weight(Context& context, DType activations, const Matrix& matrix,
                                       WeightUse use);
std::unique_ptr<Weight> make_random_weight(Context& context, DType activations, MatrixShape shape,
                                           MatrixFormat format, WeightUse use, float deviation,
                                           uint64_t seed);

// Fills memory with values of mean zero, and returns their standard deviation.
float fill_random(Context& context, void* target, DType type, int64_t bytes, uint64_t seed, float deviation);

// Writes a packed matrix row-major, in bf16.
void unpack(Context& context, const WeightView& weight, void* target);

void embed(Context& context, const Embed& op);

}  // namespace hysparse::cuda
