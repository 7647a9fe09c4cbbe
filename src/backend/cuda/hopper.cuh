// Hopper's barriers, copy engine and warpgroup products.
#pragma once

#include <cuda.h>

#include "backend/cuda/attention/tile.cuh"

namespace hysparse::cuda::attention {

// True in one lane of the warp.
__device__ inline bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen != 0;
}

struct Barrier {
  uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ void arrive_for_warp() const {
    if (lane_id() == 0) arrive();
  }
  // Arrives once the copies that this thread has started are done.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  // Also announces bytes from the copy engine, which the round then waits for.
  __device__ void arrive_with_bytes(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  // Makes all of a warp's arrivals from one lane. The bytes go last, so that the round cannot end in between.
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], 31;" ::"r"(address) : "memory");
    arrive_with_bytes(bytes);
  }
  // Waits for the end of a round. Round -1 has always ended.
  __device__ void await(uint32_t round) const {
    uint32_t done;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(address), "r"(round & 1)
          : "memory");
    } while (done == 0);
  }
};

// Starts copying the box of a `tensor_map` that begins at (row, col).
__device__ inline void copy_box(uint32_t target, const CUtensorMap& map, int row, int col, Barrier arrival) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(target),
      "l"(&map), "r"(col), "r"(row), "r"(arrival.address)
      : "memory");
}

// Makes this thread's stores to shared memory visible to the tensor cores.
__device__ inline void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest products, and stops the compiler from touching `sums` any sooner.
template <int kPending, int kCount>
__device__ __forceinline__ void await_products(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// An operand in a Tile: groups of 8 rows lie 1024 bytes apart, and the swizzle spans 128 bytes.
struct Operand {
  uint32_t low_word;

  __device__ Operand(uint32_t address, int panel_bytes) : low_word(address / 16 | panel_bytes / 16 << 16) {}
  __device__ uint64_t at(int offset) const {
    return uint64_t{1024 / 16 | 1U << 30} << 32 | (low_word + offset / 16);
  }
};

#define HYSPARSE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define HYSPARSE_SUMS_16(i) \
  HYSPARSE_SUMS_4(i), HYSPARSE_SUMS_4(i + 4), HYSPARSE_SUMS_4(i + 8), HYSPARSE_SUMS_4(i + 12)
#define HYSPARSE_SUMS_32(i) HYSPARSE_SUMS_16(i), HYSPARSE_SUMS_16(i + 16)
#define HYSPARSE_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define HYSPARSE_FIRST_32 \
  HYSPARSE_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HYSPARSE_WGMMA_32 "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" HYSPARSE_FIRST_16 "}, "
#define HYSPARSE_WGMMA_64 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" HYSPARSE_FIRST_32 "}, "
#define HYSPARSE_WGMMA_128                                                                \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" HYSPARSE_FIRST_32             \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48" \
  ", %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "

// sums = left[64, 16] * right[kColumns, 16] transposed, or that added to them.
template <int kColumns>
__device__ __forceinline__ void multiply_rows(float* sums, uint64_t left, uint64_t right, int add) {
  if constexpr (kColumns == 32) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %18, 0; " HYSPARSE_WGMMA_32 "%16, %17, p, 1, 1, 0, 0; }"
                 : HYSPARSE_SUMS_16(0)
                 : "l"(left), "l"(right), "r"(add));
  } else if constexpr (kColumns == 64) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0; " HYSPARSE_WGMMA_64 "%32, %33, p, 1, 1, 0, 0; }"
                 : HYSPARSE_SUMS_32(0)
                 : "l"(left), "l"(right), "r"(add));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0; " HYSPARSE_WGMMA_128 "%64, %65, p, 1, 1, 0, 0; }"
                 : HYSPARSE_SUMS_32(0), HYSPARSE_SUMS_32(32)
                 : "l"(left), "l"(right), "r"(add));
  }
}

// sums += left[64, 16] * right[16, kColumns]
template <int kColumns>
__device__ __forceinline__ void multiply_columns(float* sums, const uint32_t* left, uint64_t right) {
  if constexpr (kColumns == 64) {
    asm volatile(HYSPARSE_WGMMA_64 "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : HYSPARSE_SUMS_32(0)
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));
  } else {
    asm volatile(HYSPARSE_WGMMA_128 "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : HYSPARSE_SUMS_32(0), HYSPARSE_SUMS_32(32)
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));
  }
}

#undef HYSPARSE_SUMS_4
#undef HYSPARSE_SUMS_16
#undef HYSPARSE_SUMS_32
#undef HYSPARSE_FIRST_16
#undef HYSPARSE_FIRST_32
#undef HYSPARSE_WGMMA_32
#undef HYSPARSE_WGMMA_64
#undef HYSPARSE_WGMMA_128

}  // namespace hysparse::cuda::attention
