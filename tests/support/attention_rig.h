#pragma once

#include <vector>

#include "support/rig.h"

namespace hysparse::test {

struct HeadShape {
  int heads, kv_heads, key_dim, value_dim;
};

// The last `rows` positions of a sequence of `length`.
struct Tail {
  int length, rows;
};

// Attention over a randomly fragmented cache whose unused slots hold NaN.
struct AttentionRig {
  // Entry p equals entry p % `period`, if that is not 0, which makes ties.
  AttentionRig(Rig& rig, HeadShape shape, const std::vector<Tail>& tails, bool fp8, int window = 0,
               int period = 0);
  AttentionRig(const AttentionRig&) = delete;

  // Moves the entries into head pages, in a random order. The recent ones are copies with other values.
  void move_into_head_pages(Rig& rig);

  Attend op;
  std::vector<Span> spans;
  std::vector<std::vector<int32_t>> slots;  // of each sequence, by position
  Floats queries;
  Floats keys;
};

}  // namespace hysparse::test
