#pragma once

#include <span>

namespace hysparse {

// Signed integers q stand for (q - zero) * scale.
struct LevelGrid {
  float scale = 1;  // exact in bf16
  float zero = 0;
};

// A grid of this many bits with little squared error for the values, which are a multiple of four.
LevelGrid search_grid(std::span<const float> values, int bits);

}  // namespace hysparse
