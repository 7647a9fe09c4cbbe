// From Hopper on, a kernel may start while the one before it still runs, which hides the latency of a launch
// and lets it fetch weights early. Every kernel that `launch` starts must call `await_inputs` in every thread
// before it reads anything but weights or writes anything.
#pragma once

#include <cuda_runtime.h>

#include <utility>

#include "backend/cuda/context.h"

namespace hysparse::cuda {

// Waits until earlier kernels have ended, and lets the next one start.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  unsigned cluster = 1;  // blocks; more than one needs Hopper
};

template <typename... Parameters, typename... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid, Arguments&&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  constexpr int kSharedWithoutAsking = 32 << 10;
  if (grid.shared_bytes > kSharedWithoutAsking)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  cudaLaunchAttribute attributes[2] = {};
  int count = 0;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].val;
  };
  if (context.overlap_launches)
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  if (grid.cluster > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {grid.cluster, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = context.stream;
  config.attrs = attributes;
  config.numAttrs = count;
  check(cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...));
}

}  // namespace hysparse::cuda
