// 2:4 weights on the sparse tensor cores.
#pragma once

#include "backend/cuda/mma.cuh"
#include "backend/cuda/products/panels.cuh"
#include "backend/cuda/sparse/sparse_weight.h"

// The promise that indices ascend can be made from CUDA 12.5 on.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205
#define HYSPARSE_ORDERED "::ordered_metadata"
#else
#define HYSPARSE_ORDERED ""
#endif

namespace hysparse::cuda {

static_assert(kUnitCols == kBlockCols, "the dense kernels' items count units as blocks");

void launch_hopper_units(Context& context, const SparseView& weight, const TiledProduct& tiled, int items);

// sums += left[16, 32] * right[32, 8]
template <int kStep>
__device__ void multiply_add_sparse(float* sums, const uint32_t (&left)[4], const uint32_t (&right)[4],
                                    uint32_t places) {
  asm("mma.sp" HYSPARSE_ORDERED
      ".sync.aligned.m16n8k32.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
      "{%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]), "r"(right[2]),
        "r"(right[3]), "r"(places), "n"(kStep));
}

// Eight rows' inputs to a unit. Lane l points into row l % 8 of shared memory, at its (l / 8)th 16 bytes.
struct UnitInputs {
  uint32_t right[2][4];

  __device__ explicit UnitInputs(uint32_t address) {
    attention::load_matrices(right[0], address);
    attention::load_matrices(right[1], address + kUnitCols);
  }
};

// The operands of two steps of the sparse tensor cores.
template <DType kType>
struct UnitOperands {
  uint32_t left[2][4];
  uint32_t places;

  // `unit` may be in shared or global memory.
  __device__ __forceinline__ void load(const std::byte* unit) {
    places = reinterpret_cast<const uint32_t*>(unit + unit_value_bytes(kType))[lane_id()];
    if constexpr (kType == DType::int4) {
      const uint2 words = reinterpret_cast<const uint2*>(unit)[lane_id()];
      const uint32_t scales = reinterpret_cast<const uint32_t*>(unit + unit_scales_at(kType))[lane_id() / 4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        left[i / 4][i % 4] = multiply_pairs(decode_pair<kType>(i < 4 ? words.x : words.y, i % 4),
                                            __byte_perm(scales, 0, i % 2 == 0 ? 0x1010 : 0x3232));
      }
    } else {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint4 words = reinterpret_cast<const uint4*>(unit)[32 * step + lane_id()];
        left[step][0] = words.x;
        left[step][1] = words.y;
        left[step][2] = words.z;
        left[step][3] = words.w;
      }
    }
  }

  // sums[0..4] += unit[16, 64] * inputs[8, 64] transposed
  __device__ __forceinline__ void multiply_add(float* sums, const UnitInputs& inputs) const {
    multiply_add_sparse<0>(sums, left[0], inputs.right[0], places);
    multiply_add_sparse<1>(sums, left[1], inputs.right[1], places);
  }
};

}  // namespace hysparse::cuda
