#pragma once

#include <functional>

#include "backend/cuda/sparse/sparse_weight.h"
#include "backend/sparse_use.h"

namespace hysparse::cuda {

inline bool has_sparse_part(const GatedWeights& weights) {
  return sparse_view_of(weights.gate_up) != nullptr || sparse_view_of(weights.down) != nullptr;
}

// Products with sparse weights, each by the kernel that suits its pattern and rows.
class SparseProducts {
 public:
  using MultiplyDense = std::function<void(const Multiplication&)>;

  SparseProducts(Context& context, MultiplyDense multiply_dense)
      : context_(context), multiply_dense_(std::move(multiply_dense)) {}

  std::unique_ptr<Weight> prepare(DType activations, const Matrix& matrix, WeightUse use);

  // Does those of the products whose weights are sparse.
  void linear(const Linear& op, Activation activation = Activation::silu);

 private:
  Context& context_;
  MultiplyDense multiply_dense_;
  Arena expanded_;  // grows only as weights are prepared, so recorded graphs stay valid
};

}  // namespace hysparse::cuda
