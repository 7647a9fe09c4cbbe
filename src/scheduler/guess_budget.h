#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace hysparse {

// Chooses how many guesses a step checks, for the most tokens a second. Costs are in units of a step of the
// same sequences without guesses.
class GuessBudget {
 public:
  // What is assumed until it is measured, for one sequence: of a further row, and of running a drafter.
  GuessBudget(double row_cost, double draft_cost) : row_cost_(row_cost), draft_cost_(draft_cost) {}

  // How many guesses each sequence gets, and at most `most` in all. A sequence's chances never rise.
  std::vector<int> grant(std::span<const std::vector<double>> chances, int most) const;
  // Whether a drafter pays that guesses once for each sequence.
  bool worth_drafting(int sequences, double acceptance) const;

  // After a step that only decoded, and after the drafter's.
  void observe(int sequences, int guesses, double seconds);
  void observe_draft(int sequences, double seconds);
  // The sequences have changed, and with them the time of a step.
  void forget_step_times() { plain_.clear(); }

 private:
  // The last few measurements of a cost. Their median ignores steps that were disturbed or recorded.
  struct Samples {
    std::array<double, 5> latest{};
    int64_t count = 0;
    int64_t step = 0;
  };
  struct PlainStep {
    int sequences = 0;
    int64_t step = 0;
    double seconds = 0;
  };
  using Key =
      std::pair<int, int>;  // sequences, and the width in bits of the number of guesses, or 0 for the drafter

  std::optional<double> measured(Key key) const;
  double cost_of(Key key) const;
  void add_sample(Key key, double cost);
  // 0 if it is not known.
  double plain_seconds(int sequences) const;

  double row_cost_;
  double draft_cost_;
  std::map<Key, Samples> samples_;
  std::vector<PlainStep> plain_;  // recent ones
  int64_t step_ = 0;
  int64_t last_plain_ = 0;
};

}  // namespace hysparse
