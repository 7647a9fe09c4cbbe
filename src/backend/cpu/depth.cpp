// The operations with which rows leave early.
#include <algorithm>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/rows.h"

namespace hysparse::cpu {

void CpuBackend::measure_update(const MeasureUpdate& op) {
  const int cols = op.sums.cols;
  pool_.for_rows(op.sums.rows, cols, [&](int row, int worker) {
    float* sums = row_of(op.sums, row);
    const float* update = row_of(op.update, row);
    if (op.update_norm != nullptr) {
      float* normed = workers_[worker].floats.reserve(cols);
      kernels_.scale(update, inverse_rms(kernels_, update, cols, op.epsilon), op.update_norm, cols, normed);
      update = normed;
    }
    if (op.output != nullptr) {
      const float before = kernels_.sum_of_squares(sums, cols);
      op.output[row] = {0, before > 0 ? std::sqrt(kernels_.sum_of_squares(update, cols) / before) : 0};
      if (op.entropies) {
        op.output[row].entropy = std::reduce(row_of(op.entropies, row), row_of(op.entropies, row + 1)) /
                                 static_cast<float>(op.entropies.cols);
      }
    }
    kernels_.add_scaled(update, 1, cols, sums);
  });
}

void CpuBackend::permute_rows(const PermuteRows& op) {
  const int64_t cols = op.rows.cols;
  float* copy = hidden_.reserve(op.rows.rows * cols);
  std::copy_n(op.rows.as<float>(), op.rows.rows * cols, copy);
  for (int row = 0; row < op.rows.rows; ++row)
    std::copy_n(copy + op.order[row] * cols, cols, row_of(op.rows, row));
}

}  // namespace hysparse::cpu
