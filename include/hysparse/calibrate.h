#pragma once

#include <functional>
#include <string>
#include <vector>

#include "hysparse/error.h"
#include "hysparse/options.h"
#include "hysparse/request.h"

namespace hysparse {

constexpr int kShortestPassage = 64;

struct Passage {
  std::vector<Token> tokens;  // at least kShortestPassage
  bool hard = false;          // raises the least depth at which tokens may leave
};

struct CalibrationOptions {
  std::vector<Passage> fitting;   // for the estimates, and the choice of heads and anchors
  std::vector<Passage> trying;    // for measuring each setting
  std::vector<Passage> checking;  // for the last word on a combination
  double max_loss = 0.02;         // the allowed relative rise in perplexity
  int reply_tokens = 128;         // how much decoding counts against the first token
  std::string model_name;         // to record
  std::string start;   // a policy, perhaps another model's, whose methods alone are tried; optional
  std::string output;  // the policy to write
};

// What one policy measured.
struct Trial {
  std::string method;
  std::string setting;
  bool held_out = false;  // measured on `checking`
  double perplexity = 0;
  double loss = 0;       // the relative rise in perplexity over full compute
  double retrieval = 0;  // the share of a planted phrase's tokens that the model repeats at the end
  double first_token_seconds = 0;
  double token_seconds = 0;
  double speedup = 1;  // of a first token and a reply
  bool chosen = false;
};

// Called after each trial with the number done and the most that there may be. It may throw.
using CalibrationProgress = std::function<void(const Trial&, int done, int total)>;

// Writes the fastest policy found within the budget, or one that skips nothing, and returns all the trials.
HYSPARSE_API std::vector<Trial> calibrate(const EngineOptions& engine, const CalibrationOptions& options,
                                          const CalibrationProgress& progress);

// What a policy's `calibration` section says: its data set's path, and its number of samples or 0.
struct CalibrationData {
  std::string dataset;
  int sample_count = 0;
};

HYSPARSE_API CalibrationData calibration_data(const std::string& policy);

}  // namespace hysparse
