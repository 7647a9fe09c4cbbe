#include "backend/cuda/sparse/sparse_products.h"

#include <vector>

namespace hysparse::cuda {
namespace {

// Gathering's time goes by the rows and the weights kept. Past this it loses to putting the zeros back.
bool suits_gathering(const SparsePanels& layout, int rows) {
  return int64_t{rows} * layout.format.kept <= int64_t{4} * layout.shape.cols && rows <= 32;
}

}  // namespace

std::unique_ptr<Weight> SparseProducts::prepare(DType activations, const Matrix& matrix, WeightUse use) {
  auto weight = prepare_sparse_weight(context_, activations, matrix, use);
  const SparseView& view = *sparse_view_of(weight.get());
  if (activations == DType::bf16 && !view.in_units) expanded_.reserve(dense_bytes_of(view.layout));
  return weight;
}

void SparseProducts::linear(const Linear& op, Activation activation) {
  std::vector<SparseMultiplication> thin;
  for (const Product& part : op.products) {
    const SparseView* weight = sparse_view_of(part.weight);
    const int rows = part.output.rows;
    if (weight == nullptr || rows == 0) continue;
    SparseMultiplication sparse{
        *weight, {dense_shape_of(weight->layout), op.input, part.output, part.bias, activation}};
    if (weight->in_units && rows <= kThinUnitRows) {
      if (!thin.empty() && thin.back().weight.layout.format.type != weight->layout.format.type)
        multiply_units_thin(context_, std::exchange(thin, {}));
      thin.push_back(sparse);
    } else if (weight->in_units) {
      multiply_units_tiled(context_, sparse);
    } else if (suits_gathering(weight->layout, rows) || op.input.type != DType::bf16) {
      multiply_gathering(context_, sparse);
    } else {
      sparse.product.weight.data = static_cast<std::byte*>(expanded_.reserve(dense_bytes_of(weight->layout)));
      expand(context_, *weight, sparse.product.weight);
      multiply_dense_(sparse.product);
    }
  }
  multiply_units_thin(context_, thin);
}

}  // namespace hysparse::cuda
