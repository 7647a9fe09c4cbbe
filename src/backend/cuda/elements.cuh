// Loads and stores of activations whose type is known only at run time, and sums over a block.
#pragma once

#include "backend/cuda/lanes.cuh"
#include "backend/cuda/launch.cuh"

namespace hysparse::cuda {

using attention::element_at;
using attention::gate_of;
using attention::kAllLanes;
using attention::lane_id;
using attention::max_over_lanes;
using attention::pack_pair;
using attention::running_sum;
using attention::sum_over_lanes;
using attention::unpack_pair;

__device__ inline int warp_id() { return threadIdx.x / 32; }
__device__ inline int warp_count() { return blockDim.x / 32; }
__device__ inline int64_t thread_id() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// One thread for each of `count` things.
inline Grid grid_for(int64_t count, int threads = 256) {
  return {dim3(static_cast<unsigned>(ceil_div(count, threads))), threads};
}

// Consecutive elements. Sizes above one move in the widest words possible, so they must be aligned.
template <int kSize>
struct alignas(kSize > 1 ? 16 : 4) Floats {
  float at[kSize];
};

template <int kSize>
struct alignas(2 * kSize) Pairs {
  uint32_t at[kSize / 2];
};

template <int kSize>
__device__ Floats<kSize> load(const float* data, int64_t index) {
  return *reinterpret_cast<const Floats<kSize>*>(data + index);
}

// From f32 or bf16.
template <int kSize>
__device__ Floats<kSize> load(const void* data, DType type, int64_t index) {
  if (type == DType::f32) return load<kSize>(static_cast<const float*>(data), index);
  const auto* source = static_cast<const __nv_bfloat16*>(data) + index;
  Floats<kSize> values;
  if constexpr (kSize == 1) {
    values.at[0] = __bfloat162float(*source);
  } else {
    const auto pairs = *reinterpret_cast<const Pairs<kSize>*>(source);
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      values.at[2 * i] = unpack_pair(pairs.at[i]).x;
      values.at[2 * i + 1] = unpack_pair(pairs.at[i]).y;
    }
  }
  return values;
}

// To f32, bf16 or FP8.
template <int kSize>
__device__ void store(void* data, DType type, int64_t index, const Floats<kSize>& values) {
  if (type == DType::f32) {
    *reinterpret_cast<Floats<kSize>*>(static_cast<float*>(data) + index) = values;
  } else if constexpr (kSize == 1) {
    if (type == DType::bf16) {
      static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16(values.at[0]);
    } else {
      static_cast<__nv_fp8_e4m3*>(data)[index] = __nv_fp8_e4m3(values.at[0]);
    }
  } else if (type == DType::bf16) {
    Pairs<kSize> pairs;
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) pairs.at[i] = pack_pair(values.at[2 * i], values.at[2 * i + 1]);
    *reinterpret_cast<Pairs<kSize>*>(static_cast<__nv_bfloat16*>(data) + index) = pairs;
  } else {
    Pairs<kSize / 2> quads;
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      quads.at[i / 4] =
          __nv_fp8x4_e4m3(float4{values.at[i], values.at[i + 1], values.at[i + 2], values.at[i + 3]}).__x;
    }
    *reinterpret_cast<Pairs<kSize / 2>*>(static_cast<__nv_fp8_e4m3*>(data) + index) = quads;
  }
}

__device__ inline void store(void* data, DType type, int64_t index, float value) {
  store(data, type, index, Floats<1>{value});
}

template <int kSize>
__device__ Floats<kSize> operator*(Floats<kSize> left, const Floats<kSize>& right) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) left.at[i] *= right.at[i];
  return left;
}

template <int kSize>
__device__ Floats<kSize> operator*(Floats<kSize> values, float factor) {
#pragma unroll
  for (float& value : values.at) value *= factor;
  return values;
}

template <int kSize>
__device__ void add_scaled(Floats<kSize>& sums, float factor, const Floats<kSize>& values) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) sums.at[i] += factor * values.at[i];
}

template <int kSize>
__device__ float dot(const Floats<kSize>& left, const Floats<kSize>& right, float sum = 0) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) sum += left.at[i] * right.at[i];
  return sum;
}

// Combines a value from every thread of the block, and gives each the result.
template <typename T, typename Combine>
__device__ T reduce_block(T value, Combine combine) {
  __shared__ T partial[32];
#pragma unroll
  for (int step = 1; step < 32; step *= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  __syncthreads();
  if (lane_id() == 0) partial[warp_id()] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < warp_count(); ++warp) value = combine(value, partial[warp]);
  return value;
}

template <typename T>
__device__ T sum_over_block(T value) {
  return reduce_block(value, [](T a, T b) { return a + b; });
}

template <typename T>
__device__ T max_over_block(T value) {
  return reduce_block(value, [](T a, T b) { return max(a, b); });
}

// An integer that sorts as the float does.
__device__ inline uint32_t sortable(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // the sum makes -0 equal 0
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

}  // namespace hysparse::cuda
