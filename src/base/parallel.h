#pragma once

#include <algorithm>
#include <cstdint>
#include <future>
#include <thread>
#include <vector>

namespace hysparse {

// Calls run(first, end) on parts of [0, count), from several threads if the items have many elements.
template <typename Run>
void in_parallel(int64_t count, int64_t item_elements, Run run) {
  constexpr int64_t kLeastShare = 1 << 19;
  const int64_t cores = std::clamp(std::thread::hardware_concurrency(), 1U, 16U);
  const int64_t parts = std::clamp<int64_t>(count * item_elements / kLeastShare, 1, cores);
  std::vector<std::future<void>> others;
  for (int64_t part = 1; part < parts; ++part)
    others.push_back(std::async(std::launch::async, run, count * part / parts, count * (part + 1) / parts));
  run(int64_t{0}, count / parts);
  for (std::future<void>& other : others) other.get();
}

}  // namespace hysparse
