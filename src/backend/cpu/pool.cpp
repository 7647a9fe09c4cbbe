#include "backend/cpu/pool.h"

#include <hwy/cache_control.h>
#include <sched.h>

#include <chrono>
#include <fstream>
#include <system_error>
#include <utility>

#include "base/fail.h"

namespace hysparse::cpu {
namespace {

int usable_cores() {
  cpu_set_t cores;
  const bool known = sched_getaffinity(0, sizeof(cores), &cores) == 0;
  int64_t count = known ? CPU_COUNT(&cores) : std::thread::hardware_concurrency();
  // A container may see every core, yet have the time of only a few.
  if (int64_t quota = 0, period = 0; std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) {
    count = std::min(count, ceil_div(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(count, 1));
}

// Whether `done` came true within the usual gap between two operations.
template <typename Done>
bool spin_until(const Done& done) {
  constexpr std::chrono::microseconds kPatience(300);
  constexpr int kLooksPerYield = 256;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (std::chrono::steady_clock::now() < deadline) {
    for (int look = 0; look < kLooksPerYield; ++look) {
      if (done()) return true;
      hwy::Pause();
    }
    std::this_thread::yield();
  }
  return false;
}

}  // namespace

Pool::Pool(int threads) : ranges_(threads > 0 ? threads : usable_cores()) {
  try {
    for (int worker = 1; worker < size(); ++worker) threads_.emplace_back([this, worker] { serve(worker); });
  } catch (const std::system_error& error) {
    stop();
    fail(ErrorKind::device, "cannot start ", size(), " threads: ", error.what());
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Pool::share(int count, const std::function<void(int, int)>& task) {
  task_ = &task;
  for (int worker = 0; worker < size(); ++worker) {
    Range& range = ranges_[worker];
    range.next.store(static_cast<int>(int64_t{count} * worker / size()), std::memory_order_relaxed);
    range.end = static_cast<int>(int64_t{count} * (worker + 1) / size());
  }
  ++round_;
  if (sleeping_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  ++round_;
  while (!spin_until([&] { return working_ == 0; })) std::this_thread::yield();
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

uint64_t Pool::await_round_after(uint64_t round) {
  uint64_t seen = round;
  const auto opened = [&] {
    seen = round_;
    return stopping_ || (seen != round && seen % 2 == 1);
  };
  while (!spin_until(opened)) {
    std::unique_lock lock(mutex_);
    ++sleeping_;
    wake_.wait(lock, [&] { return stopping_ || round_ != seen; });
    --sleeping_;
  }
  return seen;
}

void Pool::serve(int worker) {
  for (uint64_t round = await_round_after(0); !stopping_; round = await_round_after(round)) {
    ++working_;
    if (round_ == round) drain(worker);
    --working_;
  }
}

void Pool::drain(int worker) {
  try {
    for (int offset = 0; offset < size(); ++offset) {
      Range& range = ranges_[(worker + offset) % size()];
      for (int index = range.next++; index < range.end; index = range.next++) (*task_)(index, worker);
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
}

}  // namespace hysparse::cpu
