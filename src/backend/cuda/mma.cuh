// A warp's products of 16 rows, with the instructions that every GPU since Ampere has.
#pragma once

#include "backend/cuda/attention/tile.cuh"

namespace hysparse::cuda::attention {

// sums[0..4] += left[16, 16] * right[16, 8]
__device__ inline void multiply_add(float* sums, const uint32_t* left, const uint32_t* right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

__device__ inline void load_matrices(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Each of these reads the 16 by 16 block of a tile at (row, 16 * step). The row is a multiple of 16.

template <typename Tile>
__device__ void load_left(uint32_t (&words)[4], Tile tile, int row, int step) {
  load_matrices(words, tile.chunk(lane_id() % 16, step % 4 * 2 + lane_id() / 16) + row * 128 +
                           step / 4 * Tile::kPanelBytes);
}

// Two right operands, whose columns are the tile's rows.
template <typename Tile>
__device__ void load_rows_right(uint32_t (&words)[4], Tile tile, int row, int step) {
  load_matrices(words, tile.chunk(lane_id() % 8 + lane_id() / 16 * 8, step % 4 * 2 + lane_id() / 8 % 2) +
                           row * 128 + step / 4 * Tile::kPanelBytes);
}

// Two right operands, whose columns are the tile's columns.
template <typename Tile>
__device__ void load_columns_right(uint32_t (&words)[4], Tile tile, int row, int step) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(tile.chunk(lane_id() % 16, step % 4 * 2 + lane_id() / 16) + row * 128 +
                     step / 4 * Tile::kPanelBytes)
               : "memory");
}

}  // namespace hysparse::cuda::attention
