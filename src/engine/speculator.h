#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/memory.h"
#include "engine/sequence.h"
#include "model/drafter.h"
#include "scheduler/guess_budget.h"

namespace hysparse {

// Speculative decoding. A sequence's step also runs guesses at its next tokens. All rows draw as they would
// have in steps of their own, and each counts only if the one before it drew its guess.
class Speculator {
 public:
  Speculator(const Shared& shared, Model& model, const EngineOptions& options, const CacheLimits& limits,
             int chunk_rows);

  // Before a step: adds the owners' guesses to their segments, as far as there is room.
  void extend(std::span<Sequence* const> owners, std::span<Segment> segments);
  // After it: makes new guesses, for those of its owners that are still running.
  void guess(std::span<Sequence* const> running, double step_seconds);

 private:
  // A sequence that drew a token in the step.
  struct Member {
    Sequence* sequence = nullptr;
    int32_t length = 0;  // of its job before the step
    int first_row = 0;   // of the step's outputs
  };

  // Null if every guess is to be checked.
  const GuessBudget* budget() const;
  void draft(std::span<Proposal> proposals);

  Speculation mode_;
  bool rounds_coarsely_;
  int chunk_rows_;
  int most_each_;
  int most_in_step_;
  GuessBudget assumed_;
  GuessBudget measured_ = assumed_;
  std::optional<Drafter> drafter_;
  std::vector<Member> members_;
  int guesses_ = 0;  // in the step
  bool only_decodes_ = false;
};

}  // namespace hysparse
