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

// Both are planted in a passage. At its end, the cue alone should bring the answer back.
struct Fact {
  std::vector<Token> cue;
  std::vector<Token> answer;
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
  double max_retrieval_loss = 0.03;  // the allowed fall in a trial's `retrieval`
  std::vector<Fact> facts;           // taken in turn; without any, phrases are made of each passage's tokens
};

// What one policy measured.
struct Trial {
  std::string method;
  std::string setting;
  bool held_out = false;  // measured on `checking`
  double perplexity = 0;
  double loss = 0;                 // the relative rise in perplexity over full compute
  double retrieval = 0;            // the mean probability of the whole answer to a planted fact
  double first_token_seconds = 0;  // for the longest passage; 0 in a trial that only helps to choose anchors
  double token_seconds = 0;
  double speedup = 1;  // of a first token and a reply
  bool chosen = false;
  double noise = 0;         // how far repeated timings of `speedup` typically differed, as a share of it
  double seconds_left = 0;  // an estimate for the later trials, if none is spared
};

// A trial's times mean little if its noise is above this.
constexpr double kMostTimingNoise = 0.03;

// Called after each trial with the number done and the most that there may be. It may throw.
using CalibrationProgress = std::function<void(const Trial&, int done, int total)>;

// Writes the fastest policy found within the budget, or one that skips nothing, and returns all the trials.
// If it is interrupted, the same call goes on from the measurements in `output` + ".progress".
HYSPARSE_API std::vector<Trial> calibrate(const EngineOptions& engine, const CalibrationOptions& options,
                                          const CalibrationProgress& progress);

// What a policy's `calibration` section says: its data set's path, and its number of samples or 0.
struct CalibrationData {
  std::string dataset;
  int sample_count = 0;
};

HYSPARSE_API CalibrationData calibration_data(const std::string& policy);

}  // namespace hysparse
