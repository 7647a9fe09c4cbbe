#include "compress/calibration/floats.h"

#include <algorithm>
#include <array>

namespace hysparse::calibration {

void Floats::append(const Floats& more) {
  cols = more.cols;
  values.insert(values.end(), more.values.begin(), more.values.end());
}

Floats Floats::transposed() const {
  Floats result{rows(), std::vector<float>(values.size())};
  // A cache line of the result at a time.
  constexpr int64_t kLine = 16;
  for (int64_t first = 0; first < result.cols; first += kLine) {
    const int64_t end = std::min<int64_t>(first + kLine, result.cols);
    for (int64_t j = 0; j < cols; ++j) {
      for (int64_t i = first; i < end; ++i) result.values[j * result.cols + i] = values[i * cols + j];
    }
  }
  return result;
}

HeldRows::HeldRows(Backend& backend, DType element_type, int row_count, int col_count)
    : Rows{nullptr, element_type, row_count, col_count},
      buffer_(backend.allocate(bytes_of(element_type, int64_t{row_count} * col_count))) {
  data = buffer_.get();
}

HeldRows::HeldRows(Backend& backend, DType element_type, const Floats& source)
    : HeldRows(backend, element_type, source.rows(), source.cols) {
  backend.upload(data, source.matrix(type).data.get(), bytes_of(type, std::ssize(source.values)));
}

Floats download_floats(Backend& backend, const Rows& rows) {
  Floats result{rows.cols, std::vector<float>(static_cast<size_t>(rows.rows) * rows.cols)};
  std::vector<std::byte> bytes(bytes_of(rows.type, std::ssize(result.values)));
  backend.download(bytes.data(), rows.data, std::ssize(bytes));
  decode(rows.type, bytes.data(), std::ssize(result.values), result.values.data());
  return result;
}

Floats product(Backend& backend, const Rows& input, const Weight& weight) {
  const HeldRows output(backend, DType::f32, input.rows, weight.shape().rows);
  backend.linear({input, std::array{Product{&weight, nullptr, output}}});
  return download_floats(backend, output);
}

Floats product(Backend& backend, const Floats& input, const Floats& weight) {
  return product(backend, HeldRows(backend, backend.traits().activation_type, input),
                 *backend.prepare(weight.matrix(DType::f32), WeightUse::product));
}

}  // namespace hysparse::calibration
