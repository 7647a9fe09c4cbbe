#pragma once

#include <array>
#include <map>
#include <optional>
#include <tuple>

#include "compress/calibration/journal.h"
#include "compress/calibration/quiz.h"
#include "compress/calibration/runner.h"
#include "compress/calibration/timing.h"

namespace hysparse::calibration {

enum class Set { fitting, trying, checking };

struct Quizzes {
  std::array<std::vector<Quiz>, 3> sets;

  std::span<const Quiz> operator[](Set set) const { return sets.at(static_cast<size_t>(set)); }
};

struct Quality {
  double perplexity = 0;
  double retrieval = 0;
  // From full compute's predictions. Unlike a loss it is never negative, so little text ranks policies by it.
  double distance = 0;
};

// The part of a policy that changes a prompt's entries.
Policy prompt_part(Policy policy);

// Measures policies. Those with the same `prompt_part` share their prompts, if they follow one another.
class Meter {
 public:
  // All must outlive it.
  Meter(const LoadedModel& loaded, const Checkpoint& checkpoint, const Quizzes& quizzes, Journal& journal);

  Quality quality(const Policy& policy, Set set);
  // These take the set's longest prompt.
  Timing first_token(const Policy& policy, Set set);
  Timing later_tokens(const Policy& policy, Set set);

 private:
  using Scores = std::vector<std::vector<ScoredToken>>;

  Runner& runner_for(const Policy& policy);
  Scores score(const Policy& policy, Set set);

  const LoadedModel& loaded_;
  const Checkpoint& checkpoint_;
  const Quizzes& quizzes_;
  Journal& journal_;
  int64_t spare_bytes_;
  int64_t longest_ = 0;  // tokens
  Runner full_;
  std::string full_salt_;  // under which it last read a prompt
  std::optional<Runner> own_;
  std::tuple<std::vector<int>, int, std::string> layout_;  // of `own_`
  std::map<Set, Scores> full_scores_;
  int rounds_ = 0;
};

// What calibration's caches may take in all. They take it at once, so some is left for the operations'
// scratch.
int64_t spare_bytes(const LoadedModel& loaded);
// What a set's quizzes take of a cache.
int64_t tokens_of(std::span<const Quiz> quizzes);

}  // namespace hysparse::calibration
