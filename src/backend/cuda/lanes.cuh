// Scalar arithmetic, and sums over the lanes of a warp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cmath>
#include <cstdint>
#include <numbers>

#include "base/dtype.h"
#include "base/integers.h"

namespace hysparse::cuda::attention {

constexpr unsigned kAllLanes = ~0U;
constexpr float kLog2e = std::numbers::log2e_v<float>;
// A running maximum starts here, not at minus infinity, so that subtracting it never gives NaN.
constexpr float kNoMaximum = -1e30F;

__device__ inline int lane_id() { return threadIdx.x % 32; }

template <int kLanes>
__device__ float max_over_lanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

template <int kLanes, typename T>
__device__ T sum_over_lanes(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// The sum over this lane and the earlier ones.
__device__ inline int running_sum(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, step);
    if (lane_id() >= step) value += earlier;
  }
  return value;
}

__device__ inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float gate_of(float logit) { return __fdividef(1, 1 + fast_exp2(-logit * kLog2e)); }

// max(score, 0)² / 2^maximum, for a score in units of log2. Squares cannot overflow, so any maximum will do.
__device__ inline float squared_weight(float score, float maximum) {
  const float positive = fmaxf(score, 0) * (1 / kLog2e);
  return positive * positive * fast_exp2(-maximum);
}

__device__ inline float element_at(const void* data, DType type, int64_t index) {
  if (type == DType::f32) return static_cast<const float*>(data)[index];
  if (type == DType::bf16) return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
  return static_cast<float>(static_cast<const __nv_fp8_e4m3*>(data)[index]);
}

__device__ inline uint32_t pack_pair(float low, float high) {
  uint32_t result;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

__device__ inline float2 unpack_pair(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

}  // namespace hysparse::cuda::attention
