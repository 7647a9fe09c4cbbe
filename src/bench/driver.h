#pragma once

#include <span>
#include <vector>

#include "hysparse/engine.h"

namespace hysparse::bench {

using Prompt = std::vector<Token>;

double now();
double median(std::vector<double> values);

// An engine that is given random tokens, the same in every run.
class Driver {
 public:
  // Checks that the longest context fits, and pays for first calls and page faults.
  Driver(const EngineOptions& options, int64_t longest);

  Engine& engine() { return engine_; }
  const EngineInfo& info() const { return engine_.info(); }

  int64_t between(int64_t least, int64_t most);
  Prompt fresh(int64_t length);
  // With fresh tokens in place of some.
  Prompt edited(Prompt prompt, int64_t place, int64_t removed, int64_t added);

  struct Timing {
    double seconds = 0;
    Usage usage;
  };
  Timing first_token(const Prompt& prompt, bool full_compute = false);

  // They have all begun to decode when it returns.
  std::vector<Generation> start_decoding(std::span<const Prompt> prompts);
  static void stop(std::span<Generation> generations);
  // The time for which each of them waits for a token, while all decode. Their prompts should be cached.
  double decode_together(std::span<const Prompt> prompts, int steps);
  // Tokens beyond the prompt that a sequence may have by the end of that.
  static int64_t headroom(int steps, int sequences) { return steps + kWarmUpSteps + int64_t{16} * sequences; }

  // Element n: the tokens of the last timing that went through n layers, under a policy.
  const std::vector<int64_t>& depths() const { return depths_; }

 private:
  static constexpr int kWarmUpSteps = 8;

  void count_depths_since(const std::vector<int64_t>& before);

  Engine engine_;
  uint64_t drawn_ = 0;
  std::vector<int64_t> depths_;
};

// Waits for the next tokens of a sequence that should not end.
Usage next_tokens(Generation& generation);

}  // namespace hysparse::bench
