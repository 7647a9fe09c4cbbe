#pragma once

#include <algorithm>
#include <cstdint>

#include "base/integers.h"

namespace hysparse {

constexpr int32_t kTileRows = 64;
constexpr int32_t kRowsPerSample = 16;  // of a tile's rows, one in so many reads all keys, to choose for it

// The positions of a sparse prefill. The rows of a tile choose their keys together, so an entry depends on
// all of its tile: steps, reuse and snapshots must not cut one.
struct Tiles {
  int32_t begin = 0;  // multiples of kTileRows
  int32_t end = 0;

  bool holds(int32_t position) const { return position >= begin && position < end; }
  // Any other position is a tile by itself.
  int32_t start_of(int32_t position) const { return position - (holds(position) ? position % kTileRows : 0); }
  int32_t end_of(int32_t position) const { return start_of(position) + (holds(position) ? kTileRows : 1); }
  // The whole ones in [first, last); if there are none, an empty range at `last`.
  Tiles within(int32_t first, int32_t last) const {
    const Tiles whole{round_up(std::max(first, begin), kTileRows), start_of(std::min(last, end))};
    return whole.begin < whole.end ? whole : Tiles{last, last};
  }
};

}  // namespace hysparse
