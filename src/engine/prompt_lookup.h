#pragma once

#include <array>
#include <span>
#include <vector>

#include "hysparse/request.h"

namespace hysparse {

// How often guesses have been right lately. With few trials it is near its prior.
class Acceptance {
 public:
  explicit Acceptance(double prior) : prior_(prior) {}

  double rate() const { return (hits_ + kPriorTrials * prior_) / (trials_ + kPriorTrials); }
  void add(bool right);
  // Forgets a little, so that a low rate is tried again some day.
  void age() { fade(0.995); }

 private:
  static constexpr double kPriorTrials = 3;

  void fade(double share);

  double prior_;
  double hits_ = 0;
  double trials_ = 0;
};

// Tokens that may come next, and for each the chance that it and all before it do.
struct Proposal {
  std::vector<Token> tokens;
  std::vector<double> chances;
};

// Proposes what followed the last tokens where they stood earlier in the context.
class PromptLookup {
 public:
  // Each call's context continues that of the one before.
  Proposal propose(std::span<const Token> context, int most);

 private:
  void index(std::span<const Token> context);
  void search(std::span<const Token> context);
  int32_t& bucket(std::span<const Token> context, int32_t end);
  Acceptance& acceptance_after(int length);

  // Hash chains of pairs of tokens, each known by its end. 0 ends a chain.
  std::vector<int32_t> latest_;
  std::vector<int32_t> previous_;
  int32_t seen_ = 0;    // tokens of the context
  int32_t source_ = 0;  // the `length_` tokens before here equal the last ones seen
  int32_t length_ = 0;
  // By the match's length, in powers of two. Every token tests the match, whether it was guessed or not.
  std::array<Acceptance, 5> acceptances_{Acceptance(0.3), Acceptance(0.55), Acceptance(0.75),
                                         Acceptance(0.88), Acceptance(0.96)};
};

}  // namespace hysparse
