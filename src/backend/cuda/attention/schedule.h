// Chooses the kernel for some rows of an operation, and divides their work.
#pragma once

#include "backend/cuda/attention/problem.h"

namespace hysparse::cuda::attention {

enum class Kernel { plain, portable, hopper };

struct Schedule {
  Kernel kernel = Kernel::plain;
  TileShape tile;
  Problem problem;    // with no workspace yet
  int most_keys = 0;  // of a tile
};

// With more columns, a wide tile has no registers to spare for entropies and frozen heads.
constexpr bool wide_tile_serves_skipping(int value_dim) { return value_dim <= 128; }

Kernel kernel_for(const Context& context, const Attend& op);

Schedule schedule_rows(const Context& context, const Attend& op, int first_row, int end_row);

}  // namespace hysparse::cuda::attention
