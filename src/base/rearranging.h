// Moving a matrix's elements, and changing its format, without changing their values.
#pragma once

#include <functional>
#include <optional>

#include "base/matrix.h"

namespace hysparse {

using IndexMap = std::function<int64_t(int64_t)>;

// Within each run, the even indices and then the odd ones.
inline IndexMap evens_first(int run) {
  return
      [run](int64_t index) { return index - index % run + index % (run / 2) * 2 + index % run / (run / 2); };
}

// Consecutive rows from `first` on, as a matrix of this shape. They are not copied.
Matrix rows_of(const Matrix& matrix, int64_t first, MatrixShape shape);

// Row i of the result is row source_of(i).
Matrix gather_rows(const Matrix& matrix, MatrixShape shape, const IndexMap& source_of);

// The rows of all the parts in turn, as a matrix of this shape, in a format that holds them all.
Matrix stack_rows(std::span<const Matrix> parts, MatrixShape shape);

// The same elements in shorter rows.
Matrix split_rows(const Matrix& matrix, MatrixShape shape);

// Run i of `width` columns of the result is run source_of(i).
Matrix gather_columns(const Matrix& matrix, int width, const IndexMap& source_of);

// A simple() format that holds the values of this one, unless only floats would.
std::optional<MatrixFormat> simple_format_for(MatrixFormat format);

// In a format that holds every value of the matrix's own. In floats, the columns are in their natural order.
Matrix widen_matrix(const Matrix& source, MatrixFormat format);

}  // namespace hysparse
