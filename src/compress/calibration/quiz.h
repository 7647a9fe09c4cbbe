#pragma once

#include <span>
#include <vector>

#include "hysparse/calibrate.h"

namespace hysparse::calibration {

// A passage made ready for scoring: a prompt with facts planted in it, the text that follows, and the facts
// again.
struct Quiz {
  struct Answer {
    int32_t first = 0;
    int32_t end = 0;
  };

  std::vector<Token> tokens;
  int32_t context = 0;  // the prompt's length
  int32_t text_end = 0;
  std::vector<Answer> answers;
  bool hard = false;

  std::span<const Token> prompt() const { return std::span(tokens).first(context); }
  // Whether the row at this position predicts a token of an answer.
  bool recalls(int32_t position) const;
};

// Each is as long as its passage.
std::vector<Quiz> make_quizzes(std::span<const Passage> passages, std::span<const Fact> facts);

const Quiz& longest_of(std::span<const Quiz> quizzes);

}  // namespace hysparse::calibration
