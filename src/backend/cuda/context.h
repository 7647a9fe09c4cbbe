#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/backend.h"

namespace hysparse::cuda {

// Throws Error(out_of_memory) or Error(device) unless the call succeeded.
void check(cudaError_t status);

Buffer allocate_device(int64_t bytes);

// The GPU and stream that operations run on.
class Context {
 public:
  explicit Context(const BackendOptions& options);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // Memory for one operation, aligned to 256 bytes. Ask once: a later call may move it.
  void* scratch(int64_t bytes);
  // Changes when scratch memory moves, which spoils recorded graphs.
  int scratch_version() const { return scratch_version_; }

  cudaStream_t stream = nullptr;
  int sm_count = 0;
  int shared_bytes = 0;           // the most dynamic shared memory that a block may have
  bool hopper = false;            // false when portable kernels are forced
  bool overlap_launches = false;  // see launch.cuh

 private:
  Buffer scratch_;
  int64_t scratch_bytes_ = 0;
  int scratch_version_ = 0;
};

}  // namespace hysparse::cuda
