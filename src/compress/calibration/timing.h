// Timing that a busy machine does not fool: a policy and full compute take turns, so both meet the same load.
#pragma once

#include <functional>
#include <vector>

namespace hysparse::calibration {

// Of the same work, done at the same time.
struct Pair {
  double own_seconds = 0;
  double full_seconds = 0;
};

struct Timing {
  double full_seconds = 0;  // the least
  double ratio = 1;         // the median of the policy's time over that of full compute
  double noise = 0;         // the median distance of a pair's ratio from it, relative to it
};

// Takes `least` pairs, and up to `most` while they disagree.
Timing time_pairs(int least, int most, const std::function<Pair()>& next);

}  // namespace hysparse::calibration
