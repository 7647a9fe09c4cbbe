// The only file that uses oneDNN and OpenMP.
#include <dnnl.h>
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "base/fail.h"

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

double product_flops_per_second(int threads) {
  constexpr int64_t kSize = 2048;
  std::vector<float> input(kSize * kSize);
  for (size_t index = 0; index < input.size(); ++index) input[index] = random_unit(1, index) - 0.5F;
  std::vector<float> output(input.size());
  const int earlier = omp_get_max_threads();
  omp_set_num_threads(threads);
  dnnl_status_t status = dnnl_success;
  const double seconds = best_seconds([&] {
    status = dnnl_sgemm('N', 'T', kSize, kSize, kSize, 1, input.data(), kSize, input.data(), kSize, 0,
                        output.data(), kSize);
  });
  omp_set_num_threads(earlier);
  if (status != dnnl_success) fail(ErrorKind::device, "oneDNN's product failed with status ", status);
  return 2.0 * kSize * kSize * kSize / seconds;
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
  // The copy goes first, since OpenMP's threads spin for a while after their work.
  const double bytes_per_second = copy_bytes_per_second(pool_);
  return {product_flops_per_second(pool_.size()), bytes_per_second};
}

}  // namespace hysparse::cpu
