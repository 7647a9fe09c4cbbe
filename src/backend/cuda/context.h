#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <utility>

#include "backend/backend.h"

namespace hysparse::cuda {

// Throws Error(out_of_memory) or Error(device) unless the call succeeded.
void check(cudaError_t status);

// A function of the driver, which the module does not link against.
template <typename Function>
Function driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
  return reinterpret_cast<Function>(function);
}

Buffer allocate_device(int64_t bytes);

// Memory that grows on demand. Growing moves it and loses what it held.
class Arena {
 public:
  void* reserve(int64_t bytes);
  int moves() const { return moves_; }

 private:
  Buffer buffer_;
  int64_t bytes_ = 0;
  int moves_ = 0;
};

// The GPU and stream that operations run on.
class Context {
 public:
  explicit Context(const BackendOptions& options);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // Memory for one operation, aligned to 256 bytes. Ask once: a later call may move it.
  void* scratch(int64_t bytes) { return scratch_.reserve(bytes); }
  // The same for one product within an operation.
  void* workspace(int64_t bytes) { return workspace_.reserve(bytes); }
  // Changes when either moves, which spoils recorded graphs.
  int scratch_version() const { return scratch_.moves() + workspace_.moves(); }

  // Memory for a weight. They lie end to end, since each allocation of its own would be rounded up to 2 MB.
  // None of it is freed until all of them are.
  Buffer allocate_weight(int64_t bytes);

  // For the blocks of one kernel to count each other. They are zero before and after it.
  static constexpr int kCounters = 2048;
  uint32_t* counters() const { return reinterpret_cast<uint32_t*>(counters_.get()); }

  cudaStream_t stream = nullptr;
  int sm_count = 0;
  int shared_bytes = 0;           // the most dynamic shared memory that a block may have
  bool hopper = false;            // false when portable kernels are forced
  bool overlap_launches = false;  // see launch.cuh
  bool just_selected = false;     // the last kernel may have written a selection, and may still be running

 private:
  Buffer counters_;
  Arena scratch_;
  Arena workspace_;
  std::weak_ptr<Region> weights_;
  size_t weights_room_ = 0;
  int64_t weights_end_ = 0;
};

// Lays out several arrays in one allocation.
class Layout {
 public:
  // Returns the array's offset.
  int64_t add(int64_t bytes) { return std::exchange(bytes_, bytes_ + round_up(bytes, 256)); }
  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

template <typename T>
T* at_offset(void* memory, int64_t offset) {
  return static_cast<T*>(static_cast<void*>(static_cast<std::byte*>(memory) + offset));
}

}  // namespace hysparse::cuda
