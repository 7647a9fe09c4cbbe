// What the GPU's kernel benchmarks share.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "base/fail.h"

namespace hysparse {

// Device memory for one case.
class Inputs {
 public:
  explicit Inputs(Backend& backend) : backend_(backend) {}

  template <typename T>
  T* put(const std::vector<T>& values) {
    const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
    void* target = allocate(bytes);
    backend_.upload(target, values.data(), bytes);
    return static_cast<T*>(target);
  }

  // Repeats a prime number of normal values, so that rows still differ.
  Rows normal(DType type, int rows, int cols) {
    constexpr int kPeriod = 1000003;
    static const std::vector<float> values = [] {
      std::mt19937 random(1);
      std::normal_distribution<float> distribution;
      std::vector<float> drawn(kPeriod);
      for (float& value : drawn) value = distribution(random);
      return drawn;
    }();
    const int64_t count = int64_t{rows} * cols;
    const int64_t bytes = bytes_of(type, count);
    std::vector<std::byte> first(bytes_of(type, std::min<int64_t>(kPeriod, count)));
    encode(type, values.data(), std::min<int64_t>(kPeriod, count), first.data());
    std::byte* data = allocate(bytes);
    backend_.upload(data, first.data(), std::ssize(first));
    for (int64_t done = std::ssize(first); done < bytes; done *= 2)
      backend_.copy(data + done, data, std::min(done, bytes - done));
    return {data, type, rows, cols};
  }

 private:
  std::byte* allocate(int64_t bytes) { return buffers_.emplace_back(backend_.allocate(bytes)).get(); }

  Backend& backend_;
  std::vector<Buffer> buffers_;
};

// The median of five replays of a graph that holds some 10 ms of calls.
inline double milliseconds(Backend& backend, const std::function<void()>& call) {
  static uint64_t key = 0;
  const auto time = [&](const std::function<void()>& run) {
    backend.synchronize();
    const auto start = std::chrono::steady_clock::now();
    run();
    backend.synchronize();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  };
  call();
  const int calls = static_cast<int>(std::ceil(10 / time(call)));
  const auto repeated = [&] {
    for (int i = 0; i < calls; ++i) call();
  };
  ++key;
  std::vector<double> times;
  for (int round = -2; round < 5; ++round) {
    const double elapsed = time([&] { backend.run_repeatable(key, repeated); });
    if (round >= 0) times.push_back(elapsed / calls);
  }
  std::sort(times.begin(), times.end());
  return times[2];
}

inline void print_result(const std::string& name, const std::string& kernels, double ms, double flops,
                         double bytes) {
  std::cout << R"({"case": ")" << name << R"(", "by": ")" << kernels << R"(", "ms": )" << ms
            << R"(, "flops": )" << flops << R"(, "bytes": )" << bytes << "}" << std::endl;
}

using RunCases = void (*)(const BackendOptions& options, const std::string& kernels,
                          const std::string& filter);

// Takes the arguments [hopper|portable [PART_OF_A_CASE_NAME]].
inline int run_benchmark(int count, char** arguments, RunCases run_cases) {
  try {
    for (const std::string& kernels : count > 1 ? std::vector<std::string>{arguments[1]}
                                                : std::vector<std::string>{"hopper", "portable"}) {
      if (kernels != "hopper" && kernels != "portable")
        fail(ErrorKind::invalid_argument, "the kernels are hopper or portable, not ", kernels);
      run_cases({.portable_kernels = kernels == "portable"}, kernels, count > 2 ? arguments[2] : "");
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

}  // namespace hysparse
