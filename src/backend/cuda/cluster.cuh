// The `kBlocks` neighbouring blocks of threads that share a row. More than one needs Hopper.
#pragma once

#include <cooperative_groups.h>

#include "backend/cuda/elements.cuh"

namespace hysparse::cuda {

constexpr int kClusterBlocks = 8;

template <int kBlocks>
struct Cluster {
  __device__ static int block() { return blockIdx.x % kBlocks; }

  __device__ static void meet() {
#if __CUDA_ARCH__ >= 900
    if (kBlocks > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  // The same place in one block's shared memory.
  template <typename T>
  __device__ static T* in_block(T* own, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ >= 900
    if (kBlocks > 1) return cooperative_groups::this_cluster().map_shared_rank(own, block);
#endif
    return own;
  }

  // Combines a value from every thread, and gives each the result.
  template <typename T, typename Combine>
  __device__ static T reduce(T value, Combine combine) {
    value = reduce_block(value, combine);
    if constexpr (kBlocks > 1) {
      __shared__ T of_blocks[kBlocks];
      meet();
      if (threadIdx.x < kBlocks) *in_block(of_blocks + block(), threadIdx.x) = value;
      meet();
      value = of_blocks[0];
      for (int other = 1; other < kBlocks; ++other) value = combine(value, of_blocks[other]);
    }
    return value;
  }
  template <typename T>
  __device__ static T sum(T value) {
    return reduce(value, [](T a, T b) { return a + b; });
  }
};

}  // namespace hysparse::cuda
