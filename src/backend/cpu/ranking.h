#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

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

}  // namespace hysparse::cpu
