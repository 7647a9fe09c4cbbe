#include <algorithm>
#include <chrono>
#include <cstring>
#include <vector>

#include "backend/cpu/cpu_backend.h"

namespace hysparse::cpu {
namespace {

template <typename Work>
double best_seconds(const Work& work) {
  constexpr int kRuns = 5;
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int run = 0; run < kRuns; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work();
    best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

double product_flops_per_second(Backend& backend) {
  constexpr int kSize = 2048;
  const Matrix factor = random_matrix({kSize, kSize}, {DType::bf16}, 1, 1);
  const std::unique_ptr<Weight> weight = backend.prepare(factor, WeightUse::product);
  std::vector<float> input = floats_of(factor);
  std::vector<float> output(input.size());
  const Product product{weight.get(), nullptr, {output.data(), DType::f32, kSize, kSize}};
  return 2.0 * kSize * kSize * kSize / best_seconds([&] {
           backend.linear({{input.data(), DType::f32, kSize, kSize}, {&product, 1}});
         });
}

double copy_bytes_per_second(Pool& pool) {
  constexpr int64_t kBytes = int64_t{256} << 20;
  const std::vector<char> source(kBytes, 1);
  std::vector<char> target(kBytes);
  const int64_t share = kBytes / pool.size();
  const double seconds = best_seconds([&] {
    pool.run(pool.size(),
             [&](int index, int) { std::memcpy(&target[index * share], &source[index * share], share); });
  });
  return 2.0 * kBytes / seconds;
}

}  // namespace

DeviceLimits CpuBackend::measure_limits() {
  return {product_flops_per_second(*this), copy_bytes_per_second(pool_)};
}

}  // namespace hysparse::cpu
