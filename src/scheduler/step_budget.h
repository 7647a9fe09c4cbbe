#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/cost.h"

namespace hysparse {

// Rows [begin, end) of a pass are ready to run.
struct Claim {
  const Demand* demand = nullptr;
  int32_t begin = 0;
  int32_t end = 0;
  bool decoding = false;
};

// Shares out a step by cost, since a row of the tail of a long prompt costs as much as dozens of others.
class StepBudget {
 public:
  StepBudget(const Plan& plan, Prefill schedule, int chunk_rows);

  // The rows granted to each claim: one to each that decodes, and what is left to the prompts.
  // A step in the `background` is as short as if some decoded, since a request may arrive at any time.
  std::vector<int32_t> grant(std::span<const Claim> claims, bool background = false);

  // How long the step last granted took.
  void observe(double seconds);

 private:
  int32_t affordable_rows(const Claim& claim, int32_t most, double flops) const;

  FlopCounter counter_;
  int chunk_rows_;
  double chunk_flops_;   // of a chunk at the start of a long prompt
  double shared_flops_;  // what prompts may take from a step for which others wait
  double granted_flops_ = 0;
  bool oldest_first_ = false;
};

}  // namespace hysparse
