#pragma once

#include <memory>
#include <vector>

#include "backend/cpu/packed_weight.h"
#include "backend/operations.h"
#include "backend/sparse_use.h"

namespace hysparse::cpu {

// Products with weights that are stored without their zeros.
class SparseProducts {
 public:
  SparseProducts(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool) {}

  std::unique_ptr<Weight> prepare(const Matrix& matrix, WeightUse use, WeightArena& arena);
  static bool owns(const Weight* weight);

  // Does those of the products whose weights it owns.
  void linear(const Linear& op, Activation activation = Activation::silu);

 private:
  // Some of a product's outputs, in steps of kPanelWidth, for one tile of rows.
  struct Task {
    const Product* product;
    int first_row;
    int first_output;
    int end_output;
  };

  const float* arrange_by_columns(const Rows& input);
  void run_task(const Task& task, const SparseInput& input, Activation activation) const;

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<Task> tasks_;
  Scratch<float> columns_;
};

}  // namespace hysparse::cpu
