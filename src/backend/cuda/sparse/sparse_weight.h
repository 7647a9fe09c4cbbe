// Sparse weights on the GPU. ../README.md says which kernel takes which.
#pragma once

#include <memory>

#include "backend/cuda/products/multiplication.h"
#include "base/sparse_panels.h"

namespace hysparse::cuda {

// For the sparse tensor cores, a 2:4 matrix has the dense layout's tiles, each a run of units of 64 columns.
// A unit holds each lane's left operands of two steps, then each lane's word of places, and then in INT4 the
// scales of each four lanes' two rows.
constexpr int kUnitCols = 64;
constexpr int unit_value_bytes(DType type) { return kTileRows * kUnitCols / 2 * bits_of(type) / 8; }
constexpr int unit_scales_at(DType type) { return unit_value_bytes(type) + 32 * 4; }
constexpr int unit_bytes(DType type) { return unit_scales_at(type) + (type == DType::int4 ? 8 * 4 : 0); }

struct SparseView {
  SparsePanels layout;
  const std::byte* data = nullptr;
  bool in_units = false;  // else in panels

  constexpr int units() const { return layout.shape.cols / kUnitCols; }  // of a tile
};

// `product.weight` describes the same matrix packed densely in bf16, with no data.
struct SparseMultiplication {
  SparseView weight;
  Multiplication product;
};

const SparseView* sparse_view_of(const Weight* weight);  // null for a dense one
WeightView dense_shape_of(const SparsePanels& layout);
int64_t dense_bytes_of(const SparsePanels& layout);

std::unique_ptr<Weight> prepare_sparse_weight(Context& context, DType activations, const Matrix& matrix,
                                              WeightUse use);

constexpr int kThinUnitRows = 8;

// Weights in units, at the speed of memory for up to kThinUnitRows rows. They have one type, and share
// launches.
void multiply_units_thin(Context& context, std::span<const SparseMultiplication> products);

// Weights in units, with any rows.
void multiply_units_tiled(Context& context, const SparseMultiplication& sparse);

// Weights in panels, with no tensor cores.
void multiply_gathering(Context& context, const SparseMultiplication& sparse);

// Writes weights in panels with their zeros, as `dense` describes it.
void expand(Context& context, const SparseView& weight, const WeightView& dense);

}  // namespace hysparse::cuda
