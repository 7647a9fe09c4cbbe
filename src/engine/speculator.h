#pragma once

#include <span>
#include <vector>

#include "engine/sequence.h"
#include "model/drafter.h"

namespace hysparse {

// Speculative decoding. A sequence's step also runs a guess at its next token. Both rows draw as they would
// have in steps of their own, and the second counts only if the first drew the guess.
class Speculator {
 public:
  Speculator(Backend& backend, const DrafterPlan& plan, Model& model, int sequences, int chunk_rows,
             int token_count);

  // Before a step: adds the owners' guesses to their segments, as far as there is room.
  void extend(std::span<Sequence* const> owners, std::span<Segment> segments);
  // After it, and before the sequences advance.
  void observe(std::span<const std::vector<ScoredToken>> results);
  // Makes new guesses, for those of the step's owners that are still running.
  void guess(std::span<Sequence* const> running);

 private:
  struct Member {
    const Sequence* sequence = nullptr;
    size_t segment = 0;
    int32_t length = 0;  // of its job before the step
    DraftInput input;
  };

  int chunk_rows_;
  int most_members_;
  Drafter drafter_;
  std::vector<Member> members_;  // the step's sequences that draw a token
};

}  // namespace hysparse
