// Measures each method alone, expects their effects to add up, and checks the best sums on other text.
#pragma once

#include <array>
#include <chrono>
#include <optional>

#include "compress/calibration/candidates.h"
#include "compress/calibration/meter.h"

namespace hysparse::calibration {

class Search {
 public:
  // All must outlive it.
  Search(Meter& meter, const Journal& journal, const CalibrationOptions& options,
         const CalibrationProgress& progress)
      : meter_(meter), journal_(journal), options_(options), progress_(progress) {}

  std::vector<Trial> trials;

  // Says what is to come, for the sake of progress. Only the number and the kinds of the settings matter.
  void expect(const std::vector<Sweep>& sweeps, int anchor_layers);
  // `probe` has every layer that could be an anchor.
  std::vector<int> rank_anchors(const SelectionPolicy& probe);
  Policy run(const std::vector<Sweep>& sweeps, const std::optional<CalibratedRange>& range);

 private:
  // Settings of different parts, and what they did alone.
  struct Combination {
    std::vector<std::pair<const Sweep*, const Candidate*>> settings;
    double loss = 0;
    double lost_retrieval = 0;
    double first_token = 1;  // over full compute's time
    double later_tokens = 1;

    // `next` has one setting, of a later part.
    Combination with(const Combination& next) const;
  };

  // Trials of one kind take about equally long.
  enum Kind { kAnchor, kReadsNoPrompt, kReadsPrompts, kKinds };
  static Kind kind_of(const Policy& policy) {
    return prompt_part(policy).skips() ? kReadsPrompts : kReadsNoPrompt;
  }

  void report(Trial& trial, Kind kind);
  double speedup_of(double first_token, double later_tokens) const;
  Trial& measure(const std::string& method, const Candidate& candidate, Set set);
  bool within(double loss, double lost_retrieval, double budgets) const;
  std::vector<Combination> run_sweeps(const std::vector<Sweep>& sweeps);

  Meter& meter_;
  const Journal& journal_;
  const CalibrationOptions& options_;
  const CalibrationProgress& progress_;
  Trial baseline_;
  int total_ = 0;
  std::array<int, kKinds> left_{};
  std::array<Mean, kKinds> seconds_;
  std::chrono::steady_clock::time_point reported_ = std::chrono::steady_clock::now();
  int measured_ = 0;  // the journal's count then
};

}  // namespace hysparse::calibration
