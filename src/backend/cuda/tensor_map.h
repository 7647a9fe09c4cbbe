// Matrices as Hopper's copy engine (TMA) sees them.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace hysparse::cuda {

struct Extent {
  int64_t rows = 0;
  int64_t cols = 0;
};

// A row-major matrix with elements of 1, 2 or 8 bytes, which is copied a box at a time. What lies outside it
// reads as zeros. Boxes of two-byte elements have 64 columns, and land swizzled as wgmma expects.
CUtensorMap tensor_map(const void* data, int element_bytes, Extent matrix, Extent box);

}  // namespace hysparse::cuda
