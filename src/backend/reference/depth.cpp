// The operations with which rows leave early.
#include "backend/reference/reference.h"
#include "backend/reference/vectors.h"

namespace hysparse {

using namespace reference;

void ReferenceBackend::measure_update(const MeasureUpdate& op) {
  for (int row = 0; row < op.sums.rows; ++row) {
    Vector sums = load(op.sums, row);
    Vector update = load(op.update, row);
    if (op.update_norm != nullptr) update = times(rms(update, op.epsilon), op.update_norm);
    const double before = dot(sums, sums.data());
    if (op.output != nullptr) {
      op.output[row] = {op.entropies ? static_cast<float>(mean(load(op.entropies, row))) : 0,
                        before > 0 ? static_cast<float>(std::sqrt(dot(update, update.data()) / before)) : 0};
    }
    add_scaled(sums, 1, update);
    store(op.sums, row, sums);
  }
}

void ReferenceBackend::permute_rows(const PermuteRows& op) {
  const int64_t cols = op.rows.cols;
  const std::vector<int32_t> words(op.rows.as<int32_t>(), op.rows.as<int32_t>() + op.rows.rows * cols);
  for (int row = 0; row < op.rows.rows; ++row)
    std::copy_n(&words[op.order[row] * cols], cols, op.rows.as<int32_t>() + row * cols);
}

}  // namespace hysparse
