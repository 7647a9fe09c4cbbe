// Copies from global to shared memory that run in the background.
#pragma once

#include "backend/cuda/products/blocks.cuh"

namespace hysparse::cuda {

constexpr int kScaleBytes = 64;  // of a block

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// 16 bytes, or 16 zeros if not `present`.
__device__ inline void copy_chunk(uint32_t target, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
}

// One of the four chunks of a block's scales.
__device__ inline void copy_scales(uint32_t target, const WeightView& weight, int tile, int block,
                                   int chunk) {
  copy_chunk(target + 16 * chunk,
             group_scales_at(weight, tile, block * kBlockCols + chunk / 2 * 32) + chunk % 2 * 4);
}

// A chunk of eight columns of a row of activations, which are zero past the row's end.
__device__ inline void copy_columns(uint32_t target, const void* input, int64_t row, int col, int cols) {
  copy_chunk(target, static_cast<const __nv_bfloat16*>(input) + row * cols + (col < cols ? col : 0),
             col < cols);
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest groups.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace hysparse::cuda
