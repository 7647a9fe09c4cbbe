// Small matrices on the host, and their way to and from a back end.
#pragma once

#include <vector>

#include "backend/backend.h"

namespace hysparse::calibration {

struct Floats {
  int cols = 0;
  std::vector<float> values;

  int rows() const { return cols > 0 ? static_cast<int>(values.size() / cols) : 0; }
  std::span<float> row(int64_t index) { return std::span(values).subspan(index * cols, cols); }
  std::span<const float> row(int64_t index) const { return std::span(values).subspan(index * cols, cols); }
  void append(const Floats& more);
  Floats transposed() const;
  Matrix matrix(DType type) const { return encode_matrix(values, {rows(), cols}, {type}); }
};

// Rows that own their memory.
struct HeldRows : Rows {
  HeldRows(Backend& backend, DType element_type, int row_count, int col_count);
  HeldRows(Backend& backend, DType element_type, const Floats& source);

 private:
  Buffer buffer_;
};

Floats download_floats(Backend& backend, const Rows& rows);

// input * weightᵀ
Floats product(Backend& backend, const Rows& input, const Weight& weight);
Floats product(Backend& backend, const Floats& input, const Floats& weight);

}  // namespace hysparse::calibration
