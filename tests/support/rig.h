// Runs one operation on a back end and on `reference`, from the same seeded inputs, and compares the outputs.
#pragma once

#include <functional>
#include <random>
#include <span>
#include <vector>

#include "support/targets.h"

namespace hysparse::test {

using Floats = std::vector<float>;

// Makes inputs in one back end's memory. Two rigs that are asked for the same things make the same values.
class Rig {
 public:
  // Inputs are exact in `precision`'s types, so that both sides start from equal numbers.
  Rig(Backend& backend, const BackendTraits& precision) : backend_(backend), precision_(precision) {}

  Backend& backend() { return backend_; }
  Backend* operator->() { return &backend_; }
  DType activation_type() const { return precision_.activation_type; }
  DType cache_type() const { return precision_.cache_type; }
  std::mt19937& random() { return random_; }

  Floats normal(int64_t count, float deviation = 1, float mean = 0);

  template <typename T>
  T* put(const std::vector<T>& values) {
    return static_cast<T*>(put_bytes(values.data(), static_cast<int64_t>(values.size() * sizeof(T))));
  }
  void* put(const Floats& values, DType type);

  template <typename T>
  std::vector<T> get(const T* source, int64_t count) {
    std::vector<T> values(count);
    backend_.download(values.data(), source, count * static_cast<int64_t>(sizeof(T)));
    return values;
  }
  Floats get(const Rows& rows);

  Rows rows(const Floats& values, int cols, DType type);
  Rows input(int rows, int cols, float deviation = 1) {
    return input(rows, cols, deviation, activation_type());
  }
  Rows input(int rows, int cols, float deviation, DType type);
  // Filled with NaN, so that an element left unwritten fails.
  Rows output(int rows, int cols) { return output(rows, cols, activation_type()); }
  Rows output(int rows, int cols, DType type);
  // Scaled so that a product keeps its input's size.
  const Weight* weight(MatrixShape shape, MatrixFormat format, WeightUse use = WeightUse::product);

 private:
  void* put_bytes(const void* data, int64_t bytes);

  Backend& backend_;
  BackendTraits precision_;
  std::mt19937 random_{1};
  std::vector<Buffer> buffers_;
  std::vector<std::unique_ptr<Weight>> weights_;
};

// Each element must be within `tolerance` times the sum of its own size and the root mean square of all.
void expect_close(const Floats& actual, const Floats& expected, double tolerance);

class OperationTest : public testing::TestWithParam<Target> {
 protected:
  // What `run` returns on the back end under test, and on `reference`.
  template <typename Run>
  auto both(Run run) {
    Rig tested(*backend_, backend_->traits());
    Rig reference(*reference_, backend_->traits());
    return std::pair{run(tested), run(reference)};
  }

  // `roundings` counts the times that a value may be rounded to the working precision on its way to the
  // output.
  void expect_agreement(int roundings, const std::function<Floats(Rig&)>& run);
  double tolerance(int roundings) const;
  Backend& backend() { return *backend_; }

 private:
  std::unique_ptr<Backend> backend_ = open_backend(GetParam().device, GetParam().options);
  std::unique_ptr<Backend> reference_ = open_backend(Device::reference, {});
};

#define HYSPARSE_SUITE_ON(name, fixture, targets)      \
  using name = fixture;                                \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(name); \
  INSTANTIATE_TEST_SUITE_P(On, name, testing::ValuesIn(targets), ::hysparse::test::target_name)
#define HYSPARSE_OPERATION_SUITE(name) \
  HYSPARSE_SUITE_ON(name, ::hysparse::test::OperationTest, ::hysparse::test::tuned_targets())
#define HYSPARSE_GPU_SUITE(name) \
  HYSPARSE_SUITE_ON(name, ::hysparse::test::OperationTest, ::hysparse::test::gpu_targets())

// Every weight format that a matrix of this many columns can have.
std::vector<MatrixFormat> formats_for(int cols);

// The formats that are not simple(), and so have no sparse or by-neuron kernels.
std::vector<MatrixFormat> affine_formats_for(int cols);
std::vector<MatrixFormat> all_formats_for(int cols);
std::string format_name(MatrixFormat format);

// Of any format, with about this deviation.
Matrix arbitrary_matrix(MatrixShape shape, MatrixFormat format, float deviation, uint64_t seed);

Floats join(const std::vector<Floats>& parts);

}  // namespace hysparse::test
