// Hints that bring memory into L2. They are safe before `await_inputs`.
#pragma once

#include "backend/cuda/lanes.cuh"

namespace hysparse::cuda {

constexpr int kPrefetchBytes = 64;

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A whole warp calls this, with a multiple of 16 bytes that is so aligned.
__device__ inline void prefetch_run(const void* first, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (attention::lane_id() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#else
  for (int byte = attention::lane_id() * kPrefetchBytes; byte < bytes; byte += 32 * kPrefetchBytes)
    prefetch(static_cast<const std::byte*>(first) + byte);
#endif
}

}  // namespace hysparse::cuda
