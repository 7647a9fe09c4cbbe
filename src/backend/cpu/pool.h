#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/integers.h"

namespace hysparse::cpu {

// Threads that share out numbered tasks. Each starts on its own range of them, so that it meets the same
// rows in one operation after another, and then helps the others. The caller is worker 0, and never waits
// for a thread that has not begun, so a busy machine slows it but does not stall it.
class Pool {
 public:
  explicit Pool(int threads);  // 0: one for each core that the process may use
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  int size() const { return static_cast<int>(ranges_.size()); }

  // Calls task(index, worker) for each index below `count`.
  template <typename Task>
  void run(int count, const Task& task) {
    if (count > 1 && size() > 1) return share(count, std::cref(task));
    for (int index = 0; index < count; ++index) task(index, 0);
  }

  // Calls task(row, worker) for each row, in batches large enough to repay a hand-over.
  template <typename Task>
  void for_rows(int rows, int64_t elements_in_row, const Task& task) {
    constexpr int64_t kBatchElements = 16384;
    const int batch = static_cast<int>(ceil_div(kBatchElements, std::max<int64_t>(elements_in_row, 1)));
    run(ceil_div(rows, batch), [&](int index, int worker) {
      for (int row = index * batch; row < std::min(rows, (index + 1) * batch); ++row) task(row, worker);
    });
  }

 private:
  static constexpr int kCacheLine = 64;

  struct alignas(kCacheLine) Range {
    std::atomic<int> next = 0;
    int end = 0;
  };

  void share(int count, const std::function<void(int, int)>& task);
  void serve(int worker);
  uint64_t await_round_after(uint64_t round);
  void drain(int worker);
  void stop();

  alignas(kCacheLine) std::atomic<uint64_t> round_ = 0;  // odd while threads may join in
  std::atomic<int> working_ = 0;
  std::atomic<int> sleeping_ = 0;
  std::atomic<bool> stopping_ = false;
  const std::function<void(int, int)>* task_ = nullptr;
  std::vector<Range> ranges_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::exception_ptr failure_;
  std::vector<std::thread> threads_;
};

}  // namespace hysparse::cpu
