// A skipping policy as its manual states it: one token or tile at a time, everything computed, and then
// masked.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "hysparse/request.h"
#include "plan/policy.h"

namespace hysparse::test {

struct MaskedRun {
  std::vector<std::vector<double>> logprobs;                                // after each token
  int left = 0, frozen = 0, unselected = 0, thinned = 0, outside_tile = 0;  // how often each method acted
};

// For the models of `write_ordinary_config`. The first `context` tokens are the prompt.
MaskedRun run_masked(const std::string& folder, const Policy& policy, const std::vector<Token>& tokens,
                     int context);

}  // namespace hysparse::test
