// What the two tiled kernels share. An item of work is a panel of the weights times a batch of rows, and each
// of eight warps takes one strip of the panel.
#pragma once

#include "backend/cuda/products/copies.cuh"
#include "backend/cuda/products/outputs.cuh"

namespace hysparse::cuda {

constexpr int kPanelStrips = 8;
constexpr int kPanelTiles = 2 * kPanelStrips;
constexpr int kHopperBatchRows = 176;
constexpr int kPortableBatchRows = 128;

// The output's columns come in fours, or twos if gated. With several splits of the weight's columns, each
// writes a whole output, one after the other.
struct TiledProduct {
  Multiplication product;
  int panels = 0;
  int splits = 1;
};

void launch_hopper(Context& context, const TiledProduct& tiled, int item_bound);
void launch_portable(Context& context, const TiledProduct& tiled, int item_bound);

struct Item {
  Batch batch;
  int panel;
  int split;
  int first_block;
  int end_block;
};

// Items that run at once cover a band of batches and a few panels, so that L2 serves most of their reads.
__device__ inline Item item_at(const TiledProduct& tiled, int index, int batches, int rows_in_batch) {
  constexpr int kBand = 12;
  const int split = index % tiled.splits;
  const int place = index / tiled.splits;
  const int first = place / (kBand * tiled.panels) * kBand;
  const int height = min(kBand, batches - first);
  const int within = place - first * tiled.panels;
  const int blocks = tiled.product.weight.blocks;
  return {batch_at(tiled.product, first + within % height, rows_in_batch), within / height, split,
          blocks * split / tiled.splits, blocks * (split + 1) / tiled.splits};
}

// For inputs that `round_rows` has made.
template <int kSums>
__device__ __forceinline__ void scale_by_inputs(const Multiplication& product, const Item& item,
                                                float (&sums)[2][kSums]) {
#pragma unroll
  for (int i = 0; i < kSums / 2; ++i) {
    const int row = item.batch.first + i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
    const float scale = __ldg(product.input_scales + input_row(product, min(row, product.output.rows - 1)));
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2] *= scale;
  }
}

// A lane has four consecutive rows of the weights, for two rows of each eight in the batch.
template <int kSums>
__device__ __forceinline__ void store_strip(const Multiplication& product, const Item& item, int strip,
                                            const float (&sums)[2][kSums]) {
  const WeightView& weight = product.weight;
  const Rows& output = product.output;
  const int tile = item.panel * kPanelTiles + 2 * strip;
  const int first = first_row_of(tile, lane_id());
  const int col = weight.gated ? first / 2 : first;
  if (col >= output.cols) return;
  Floats<4> scales{1, 1, 1, 1};
  Floats<4> bias{};
  if (weight.scales != nullptr)
    scales = load<4>(weight.scales, int64_t{item.batch.expert} * weight.padded_rows() + first);
  if (product.bias != nullptr && item.split == 0 && first < weight.rows)
    bias = load<4>(product.bias, int64_t{item.batch.expert} * weight.rows + first);
  const int lane_row = lane_id() % 4 * 2;
  const int rows = item.batch.rows - lane_row;
  const int64_t origin =
      (int64_t{item.split} * output.rows + item.batch.first + lane_row) * output.cols + col;
  const auto for_each_row = [&](auto* target, auto put) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const Floats<4> values{
            sums[0][i + j] * scales.at[0] + bias.at[0], sums[0][i + j + 2] * scales.at[1] + bias.at[1],
            sums[1][i + j] * scales.at[2] + bias.at[2], sums[1][i + j + 2] * scales.at[3] + bias.at[3]};
        put(target + origin + (2 * i + j) * output.cols, values, 2 * i + j < rows);
      }
    }
  };
  if (weight.gated) {
    for_each_row(static_cast<__nv_bfloat16*>(output.data),
                 [&](void* at, const Floats<4>& values, bool wanted) {
                   const uint32_t pair = pack_pair(gated(product.activation, values.at[0], values.at[1]),
                                                   gated(product.activation, values.at[2], values.at[3]));
                   if (wanted) *static_cast<uint32_t*>(at) = pair;
                 });
  } else if (product.activation == Activation::relu_squared) {
    for_each_row(static_cast<__nv_bfloat16*>(output.data), [](void* at, Floats<4> values, bool wanted) {
      for (float& value : values.at) value = relu_squared(value);
      if (wanted) store(at, DType::bf16, 0, values);
    });
  } else if (output.type == DType::bf16) {
    for_each_row(static_cast<__nv_bfloat16*>(output.data),
                 [](void* at, const Floats<4>& values, bool wanted) {
                   if (wanted) store(at, DType::bf16, 0, values);
                 });
  } else {
    for_each_row(static_cast<float*>(output.data), [](void* at, const Floats<4>& values, bool wanted) {
      if (wanted) store(at, DType::f32, 0, values);
    });
  }
}

}  // namespace hysparse::cuda
