// Warpgroup products whose left operand is in registers, for each height of a batch.
#pragma once

#include <cstdint>

#include "backend/cuda/hopper.cuh"

namespace hysparse::cuda {

#define HYSPARSE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define HYSPARSE_SUMS_8(i) HYSPARSE_SUMS_4(i), HYSPARSE_SUMS_4(i + 4)
#define HYSPARSE_SUMS_24(i) HYSPARSE_SUMS_8(i), HYSPARSE_SUMS_8(i + 8), HYSPARSE_SUMS_8(i + 16)
#define HYSPARSE_FIRST_24                                                                                \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
  "%22, %23"
#define HYSPARSE_FIRST_48                                                                             \
  HYSPARSE_FIRST_24                                                                                   \
  ", %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, " \
  "%43, %44, %45, %46, %47"
#define HYSPARSE_FIRST_64 \
  HYSPARSE_FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define HYSPARSE_FIRST_72 HYSPARSE_FIRST_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define HYSPARSE_FIRST_88 \
  HYSPARSE_FIRST_72 ", %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87"
#define HYSPARSE_FIRST_96 HYSPARSE_FIRST_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define HYSPARSE_WGMMA_OF(shape, ending, names, operands, ...)                                    \
  asm volatile("wgmma.mma_async.sync.aligned." shape " {" names "}, " operands ending:__VA_ARGS__ \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))
#define HYSPARSE_WGMMA(rows, ...)                                                   \
  if constexpr (kFp8)                                                               \
    HYSPARSE_WGMMA_OF("m64n" #rows "k32.f32.e4m3.e4m3", ", 1, 1, 1;", __VA_ARGS__); \
  else                                                                              \
    HYSPARSE_WGMMA_OF("m64n" #rows "k16.f32.bf16.bf16", ", 1, 1, 1, 0;", __VA_ARGS__)

// sums += left[64, 16] * right[2 * kSums, 16] transposed; in FP8, with twice the columns
template <bool kFp8, int kSums>
__device__ __forceinline__ void multiply_batch(float (&sums)[kSums], const uint32_t (&left)[4],
                                               uint64_t right) {
  if constexpr (kSums == 24) {
    HYSPARSE_WGMMA(48, HYSPARSE_FIRST_24, "{%24, %25, %26, %27}, %28", HYSPARSE_SUMS_24(0));
  } else if constexpr (kSums == 48) {
    HYSPARSE_WGMMA(96, HYSPARSE_FIRST_48, "{%48, %49, %50, %51}, %52", HYSPARSE_SUMS_24(0),
                   HYSPARSE_SUMS_24(24));
  } else if constexpr (kSums == 64) {
    HYSPARSE_WGMMA(128, HYSPARSE_FIRST_64, "{%64, %65, %66, %67}, %68", HYSPARSE_SUMS_24(0),
                   HYSPARSE_SUMS_24(24), HYSPARSE_SUMS_8(48), HYSPARSE_SUMS_8(56));
  } else if constexpr (kSums == 96) {
    HYSPARSE_WGMMA(192, HYSPARSE_FIRST_96, "{%96, %97, %98, %99}, %100", HYSPARSE_SUMS_24(0),
                   HYSPARSE_SUMS_24(24), HYSPARSE_SUMS_24(48), HYSPARSE_SUMS_24(72));
  } else if constexpr (kSums == 72) {
    HYSPARSE_WGMMA(144, HYSPARSE_FIRST_72, "{%72, %73, %74, %75}, %76", HYSPARSE_SUMS_24(0),
                   HYSPARSE_SUMS_24(24), HYSPARSE_SUMS_24(48));
  } else {
    static_assert(kSums == 88);
    HYSPARSE_WGMMA(176, HYSPARSE_FIRST_88, "{%88, %89, %90, %91}, %92", HYSPARSE_SUMS_24(0),
                   HYSPARSE_SUMS_24(24), HYSPARSE_SUMS_24(48), HYSPARSE_SUMS_8(72), HYSPARSE_SUMS_8(80));
  }
}

// Starts the products of one block of columns, all but the last of which have ended when it returns.
// load(step) fills left[step % 2], and has been called for step 0.
template <int kSteps, bool kFp8 = false, int kSums, typename Load>
__device__ __forceinline__ void multiply_block(float (&sums)[2][kSums], const uint32_t (&left)[2][2][4],
                                               const attention::Operand& inputs, Load load) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    attention::begin_products();
    multiply_batch<kFp8>(sums[0], left[step % 2][0], inputs.at(32 * step));
    multiply_batch<kFp8>(sums[1], left[step % 2][1], inputs.at(32 * step));
    attention::commit_products();
    if (step > 0) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step + 1 < kSteps) load(step + 1);
  }
}

// Stops the compiler from moving work on the sums past this point, either way.
template <int kSums>
__device__ __forceinline__ void pin(float (&sums)[2][kSums]) {
#pragma unroll
  for (int i = 0; i < 2 * kSums; ++i) asm volatile("" : "+f"(sums[i / kSums][i % kSums])::"memory");
}

#undef HYSPARSE_SUMS_4
#undef HYSPARSE_SUMS_8
#undef HYSPARSE_SUMS_24
#undef HYSPARSE_FIRST_24
#undef HYSPARSE_FIRST_48
#undef HYSPARSE_FIRST_64
#undef HYSPARSE_FIRST_72
#undef HYSPARSE_FIRST_88
#undef HYSPARSE_FIRST_96
#undef HYSPARSE_WGMMA
#undef HYSPARSE_WGMMA_OF

}  // namespace hysparse::cuda
