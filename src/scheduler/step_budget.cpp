#include "scheduler/step_budget.h"

#include <algorithm>

namespace hysparse {
namespace {

constexpr double kSharedStepSeconds = 0.11;
// In chunks. The upper limit keeps cancellation prompt; the lower one keeps prompts moving on slow hardware.
constexpr double kLargestStep = 16;
constexpr double kSmallestStep = 1.0 / 8;

// The most of the `wanted` rows that cut no tile; or those of one tile, if there is room for `most`.
int32_t whole_tiles(const Claim& claim, int32_t wanted, int32_t most) {
  const Goal& goal = claim.demand->goal;
  if (claim.begin + wanted == goal.end) return wanted;
  const int32_t end =
      std::max(goal.tiles.start_of(claim.begin + wanted), std::min(goal.tiles.end_of(claim.begin), goal.end));
  return end - claim.begin <= most ? end - claim.begin : 0;
}

}  // namespace

StepBudget::StepBudget(const Plan& plan, Prefill schedule, int chunk_rows)
    : counter_(plan), chunk_rows_(chunk_rows) {
  chunk_flops_ = counter_.count(demand_of(plan, schedule, {0, 0, chunk_rows, chunk_rows}), 0, chunk_rows);
  // Never less than the whole model takes for one row, should the plan need almost nothing of the others.
  chunk_flops_ = std::max(chunk_flops_, counter_.count(demand_of(plan, schedule, {0, 0, 0, 1}), 0, 1));
  shared_flops_ = chunk_flops_ * kSmallestStep;
}

std::vector<int32_t> StepBudget::grant(std::span<const Claim> claims, bool background) {
  std::vector<int32_t> granted(claims.size());
  std::vector<size_t> prompts;
  int32_t rows = chunk_rows_;
  for (size_t i = 0; i < claims.size(); ++i) {
    if (!claims[i].decoding) {
      prompts.push_back(i);
    } else if (rows > 0) {
      granted[i] = 1;
      --rows;
    }
  }
  // Taking turns, short prompts are answered soon and long ones never starve.
  oldest_first_ = !oldest_first_;
  if (!oldest_first_) {
    std::stable_sort(prompts.begin(), prompts.end(), [&](size_t a, size_t b) {
      return claims[a].end - claims[a].begin < claims[b].end - claims[b].begin;
    });
  }
  const double budget =
      background || prompts.size() < claims.size() ? shared_flops_ : chunk_flops_ * kLargestStep;
  granted_flops_ = 0;
  for (const size_t i : prompts) {
    if (rows == 0 || granted_flops_ >= budget) break;
    const Claim& claim = claims[i];
    const int32_t most = std::min(rows, claim.end - claim.begin);
    granted[i] = whole_tiles(claim, affordable_rows(claim, most, budget - granted_flops_), most);
    rows -= granted[i];
    granted_flops_ += counter_.count(*claim.demand, claim.begin, claim.begin + granted[i]);
  }
  return granted;
}

void StepBudget::observe(double seconds) {
  // A small step says little about the rate of a large one.
  if (granted_flops_ < shared_flops_ / 2 || seconds <= 0) return;
  shared_flops_ = std::clamp(granted_flops_ * kSharedStepSeconds / seconds, chunk_flops_ * kSmallestStep,
                             chunk_flops_ * kLargestStep);
}

// At least one.
int32_t StepBudget::affordable_rows(const Claim& claim, int32_t most, double flops) const {
  int32_t least = 1;
  while (least < most) {
    const int32_t middle = most - (most - least) / 2;
    if (counter_.count(*claim.demand, claim.begin, claim.begin + middle) <= flops) {
      least = middle;
    } else {
      most = middle - 1;
    }
  }
  return least;
}

}  // namespace hysparse
