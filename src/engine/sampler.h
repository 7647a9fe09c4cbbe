#pragma once

#include <map>
#include <set>
#include <span>
#include <vector>

#include "backend/operations.h"

namespace hysparse {

// Turns a request's sampling settings and history into the arguments of each draw.
class Sampler {
 public:
  Sampler(const Sampling& settings, std::span<const Token> prompt);

  Draw draw() const;
  std::vector<LogitEdit> edits() const;
  void record(Token token);
  // Whether the same logits always give the same tokens.
  bool repeatable() const { return settings_.seed || draw().temperature == 0; }

 private:
  LogitEdit& edit_for(Token token);

  Sampling settings_;
  uint64_t seed_;
  uint64_t drawn_ = 0;
  std::map<Token, LogitEdit> edits_;
  std::set<Token> in_output_;
};

}  // namespace hysparse
