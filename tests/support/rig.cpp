#include "support/rig.h"

#include <cmath>
#include <limits>

namespace hysparse::test {

Floats Rig::normal(int64_t count, float deviation, float mean) {
  std::normal_distribution<float> distribution(mean, deviation);
  Floats values(count);
  for (float& value : values) value = distribution(random_);
  return values;
}

void* Rig::put_bytes(const void* data, int64_t bytes) {
  void* target = buffers_.emplace_back(backend_.allocate(bytes)).get();
  backend_.upload(target, data, bytes);
  return target;
}

void* Rig::put(const Floats& values, DType type) {
  std::vector<std::byte> bytes(bytes_of(type, std::ssize(values)));
  encode(type, values.data(), std::ssize(values), bytes.data());
  return put(bytes);
}

Floats Rig::get(const Rows& rows) {
  Floats values(static_cast<size_t>(rows.rows) * rows.cols);
  const auto bytes = get(rows.as<std::byte>(), bytes_of(rows.type, std::ssize(values)));
  decode(rows.type, bytes.data(), std::ssize(values), values.data());
  return values;
}

Rows Rig::rows(const Floats& values, int cols, DType type) {
  return {put(values, type), type, static_cast<int>(values.size() / cols), cols};
}

Rows Rig::input(int rows, int cols, float deviation, DType type) {
  return this->rows(normal(int64_t{rows} * cols, deviation), cols, type);
}

Rows Rig::output(int rows, int cols, DType type) {
  return this->rows(Floats(static_cast<size_t>(rows) * cols, std::numeric_limits<float>::quiet_NaN()), cols,
                    type);
}

const Weight* Rig::weight(MatrixShape shape, MatrixFormat format, WeightUse use) {
  const Matrix matrix =
      random_matrix(shape, format, 1 / std::sqrt(static_cast<float>(shape.cols)), random_());
  return weights_.emplace_back(backend_.prepare(matrix, use)).get();
}

void expect_close(const Floats& actual, const Floats& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  ASSERT_FALSE(expected.empty());
  double squares = 0;
  for (const double value : expected) squares += value * value;
  const double typical = std::sqrt(squares / static_cast<double>(expected.size()));
  std::vector<size_t> wrong;
  for (size_t i = 0; i < expected.size(); ++i) {
    const bool close = std::fabs(actual[i] - expected[i]) <= tolerance * (std::fabs(expected[i]) + typical);
    if (!close) wrong.push_back(i);
  }
  ASSERT_TRUE(wrong.empty()) << wrong.size() << " of " << expected.size() << " elements differ, from "
                             << wrong[0] << " (" << actual[wrong[0]] << " for " << expected[wrong[0]]
                             << ") to " << wrong.back() << " (" << actual[wrong.back()] << " for "
                             << expected[wrong.back()] << ")";
}

// A rounding to bf16 errs by at most 2^-8 of a value, so its deviation is under 2^-8 / sqrt(3). Roundings of
// a sum's terms are independent: they add up to that share of a typical output, and several add in squares.
// Six deviations cover the largest of millions of elements. In f32, the accumulation of up to 2^16 terms
// dominates: 2^-24 * sqrt(2^16).
double OperationTest::tolerance(int roundings) const {
  const double unit = GetParam().options.precision == Precision::bf16 ? 0x1p-8 : 0x1p-16;
  return 6 * unit * std::sqrt(roundings / 3.0);
}

void OperationTest::expect_agreement(int roundings, const std::function<Floats(Rig&)>& run) {
  const auto [actual, expected] = both(run);
  expect_close(actual, expected, tolerance(roundings));
}

std::vector<MatrixFormat> formats_for(int cols) {
  std::vector<MatrixFormat> formats{{DType::f32}, {DType::f16}, {DType::bf16}};
  for (const DType type : {DType::fp8, DType::int8, DType::int4}) {
    formats.push_back({type, cols});
    for (const int group : {32, 128}) {
      if (cols > group && cols % group == 0) formats.push_back({type, group});
    }
  }
  return formats;
}

Floats join(const std::vector<Floats>& parts) {
  Floats all;
  for (const Floats& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

}  // namespace hysparse::test
