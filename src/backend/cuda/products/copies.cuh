// Copies from global to shared memory that run in the background.
#pragma once

#include "backend/cuda/products/affine.cuh"

namespace hysparse::cuda {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// 16 bytes, or 16 zeros if not `present`.
__device__ inline void copy_chunk(uint32_t target, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
}

// The same through L1. If every block of threads read one short row from L2, they would queue for it.
__device__ inline void copy_common_chunk(uint32_t target, const void* source, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
}

// Makes the compiler keep a value in a register. In a hot loop it would rather work it out again each time.
__device__ inline uint32_t kept(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <typename T>
__device__ const std::byte* kept(const T* pointer) {
  asm volatile("" : "+l"(pointer));
  return reinterpret_cast<const std::byte*>(pointer);
}

// Copies one chunk of a tile's records, block after block. Each 32 columns have a record, in half of the
// fragment's staged bytes.
template <typename Reader>
class ScaleCopier {
 public:
  static constexpr int kChunks = Reader::kStagedBytes / 16;  // of a block

  __device__ ScaleCopier(const WeightView& weight, int tile, int chunk)
      : source_(kept(record_at(weight, tile, 0) + min(chunk % (kChunks / 2) * 16U, bytes(weight) - 16))),
        col_(chunk / (kChunks / 2) * 32) {}

  __device__ void copy(uint32_t target, const WeightView& weight, int block) const {
    copy_chunk(target, source_ + uint64_t{group_at(weight, block * kBlockCols + col_)} * bytes(weight));
  }

 private:
  __device__ static uint32_t bytes(const WeightView& weight) {
    return Reader::kAffine ? weight.record_bytes : 32;
  }

  const std::byte* source_;
  int col_;
};

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest groups.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace hysparse::cuda
