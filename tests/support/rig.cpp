#include "support/rig.h"

#include <cmath>
#include <limits>

#include "base/codes.h"
#include "base/fail.h"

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
      arbitrary_matrix(shape, format, 1 / std::sqrt(static_cast<float>(shape.cols)), random_());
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

std::vector<MatrixFormat> affine_formats_for(int cols) {
  using enum DType;
  using enum Offsets;
  if (cols % 32 != 0) return {{.type = int4, .group = cols, .offsets = zero_points}};
  const int wide = cols % 256 == 0 ? 256 : cols % 96 == 0 ? 96 : cols;
  const auto format = [](DType type, int group, int subgroup, Offsets offsets) {
    return MatrixFormat{.type = type, .group = group, .subgroup = subgroup, .offsets = offsets};
  };
  return {
      format(int4, wide, 32, added),      format(int4, wide, 16, added),      format(int4, 32, 0, added),
      format(int4, wide, 0, zero_points), format(int5, 32, 0, none),          format(int5, wide, 32, added),
      format(int6, wide, 16, none),       format(int6, 32, 0, zero_points),   format(int8, wide, 16, added),
      format(int8, cols, 0, zero_points), format(nonlinear4, wide, 32, none), format(fp4, 32, 0, none),
      format(fp4, cols, 16, none)};
}

std::vector<MatrixFormat> all_formats_for(int cols) {
  std::vector<MatrixFormat> formats = formats_for(cols);
  for (const MatrixFormat format : affine_formats_for(cols)) formats.push_back(format);
  return formats;
}

std::string format_name(MatrixFormat format) {
  return concat(name_of(format.type), "/", format.group, "/", format.subgroup, "/",
                static_cast<int>(format.offsets));
}

Matrix arbitrary_matrix(MatrixShape shape, MatrixFormat format, float deviation, uint64_t seed) {
  if (format.simple()) return random_matrix(shape, format, deviation, seed);
  Matrix matrix{shape, format};
  std::mt19937 random(seed);
  for (std::byte& byte : std::span(matrix.allocate(), shape.total_rows() * matrix.row_bytes()))
    byte = std::byte(random());
  const auto levels = static_cast<float>(format.type == DType::nonlinear4 ? 256
                                         : format.type == DType::fp4      ? 10
                                                                          : 1 << bits_of(format.type));
  const float unit = deviation * 3.5F / levels / (format.subgroup != 0 ? 48 : 1);
  const auto near_one = [&] { return 0.75F + static_cast<float>(random() % 128) / 256; };
  for (float& scale : matrix.scales)
    scale = round_to(DType::f16, 64 * unit * near_one()) / (random() % 2 == 0 ? 64 : -64);
  for (size_t index = 0; index < matrix.offsets.size(); ++index) {
    const float centre = -matrix.scales[index] * std::max<float>(centre_of(format.type), 1);
    matrix.offsets[index] = format.offsets == Offsets::added
                                ? round_to(DType::f16, 64 * centre * near_one()) / 64
                                : static_cast<float>(random() % 7) - 3;
  }
  for (int8_t& each : matrix.subscales) {
    const float value = 48 * near_one();
    encode(format.subscale_type(), &value, 1, &each);
  }
  for (int8_t& each : matrix.suboffsets) each = static_cast<int8_t>(48 * near_one());
  return matrix;
}

Floats join(const std::vector<Floats>& parts) {
  Floats all;
  for (const Floats& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

}  // namespace hysparse::test
