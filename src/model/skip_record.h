#pragma once

#include <cstdint>
#include <vector>

#include "plan/tiles.h"

namespace hysparse {

struct Mean {
  double sum = 0;
  int64_t count = 0;

  void add(double value) {
    sum += value;
    ++count;
  }
  double value() const { return count > 0 ? sum / static_cast<double>(count) : 0; }
};

// What a policy needs to know of one request, and what its steps have measured.
struct SkipRecord {
  int32_t context = 0;                 // the tokens that count as its prompt
  std::vector<uint64_t> frozen_heads;  // for each layer, a bit for each KV head; empty until decided
  Tiles tiles;                         // of its sparse prefill
  bool awaits_warmup = false;          // to decide them; it then takes no entries from others
  std::vector<std::vector<Mean>> warmup_entropies;  // [layer][query head]
  Mean entropy;     // of the prompt's rows, in the layer of the calibrated range
  Mean change;      // likewise
  Mean confidence;  // of the rows that left by their estimated gain
};

}  // namespace hysparse
