#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "backend/cpu/kernels.h"

namespace hysparse::cpu {

constexpr float kNever = -std::numeric_limits<float>::infinity();

// Orders indices by their scores: the highest first, the lower index on a tie, and NaN last.
struct RanksBefore {
  const float* scores;

  float score(int32_t index) const { return std::isnan(scores[index]) ? kNever : scores[index]; }
  bool operator()(int32_t a, int32_t b) const {
    return score(a) > score(b) || (score(a) == score(b) && a < b);
  }
};

// The best `wanted` of `count` indices, in no order. One pass, which skips what cannot be among them.
inline void find_best(const float* scores, int count, int wanted, std::vector<int32_t>& best) {
  const RanksBefore before{scores};
  best.resize(std::min(count, wanted));
  std::iota(best.begin(), best.end(), 0);
  if (wanted == 0 || wanted >= count) return;
  const auto prune = [&] {
    std::nth_element(best.begin(), best.begin() + wanted - 1, best.end(), before);
    best.resize(wanted);
    return before.score(best.back());
  };
  float floor = prune();
  for (int32_t index = wanted; index < count; ++index) {
    if (!(scores[index] > floor)) continue;
    best.push_back(index);
    if (std::ssize(best) == int64_t{2} * wanted) floor = prune();
  }
  prune();
}

// The same, best first.
inline void rank_best(const float* scores, int count, int wanted, std::vector<int32_t>& best) {
  find_best(scores, count, wanted, best);
  std::sort(best.begin(), best.end(), RanksBefore{scores});
}

constexpr int32_t kAboveEveryRank = std::numeric_limits<int32_t>::max();

// An integer that is ordered as the score is. NaN is as low as kNever.
inline int32_t rank_of(float score) {
  const auto bits = std::bit_cast<int32_t>(std::isnan(score) ? kNever : score);
  return bits < 0 ? -(bits & kAboveEveryRank) : bits;
}

// Of the ranks below `limit`, drops the `most` lowest, the higher index first on a tie. Afterwards exactly
// those are below the bar that it returns. Bisection in vectors beats sorting once many are kept.
inline int32_t drop_lowest(const Kernels& kernels, std::span<int32_t> ranks, int most,
                           int32_t limit = kAboveEveryRank) {
  const auto below = [&](int32_t bar) {
    return kernels.count_below(ranks.data(), static_cast<int>(ranks.size()), bar);
  };
  if (below(limit) <= most) return limit;
  int32_t low = rank_of(kNever);
  for (int32_t high = limit; low + 1 < high;) {
    const int32_t middle = std::midpoint(low, high);
    const int count = below(middle);
    if (count == most) return middle;
    (count < most ? low : high) = middle;
  }
  for (int missing = most - below(low), index = static_cast<int>(ranks.size()) - 1; missing > 0; --index) {
    if (ranks[index] == low) --ranks[index], --missing;
  }
  return low;
}

}  // namespace hysparse::cpu
