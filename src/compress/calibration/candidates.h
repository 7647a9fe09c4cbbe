// The settings that calibration tries.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/policy_file.h"
#include "compress/calibration/observation.h"

namespace hysparse::calibration {

// A policy takes at most one setting of each.
enum class Part { depth, attention, ffn };

struct Candidate {
  std::string setting;
  Policy policy;
};

// One method's settings, each skipping more than the one before.
struct Ladder {
  std::string method;
  Part part = Part::depth;
  std::vector<Candidate> rungs;
};

// Those of all methods that the plan allows, or of the methods that `start` uses. Ladders whose weights lie
// alike are neighbours. `context` is the longest that they will be tried on. `predictor` is a path, or empty.
std::vector<Ladder> ladders_for(const Plan& plan, const Observation& seen, int context,
                                const std::string& predictor, const PolicyFile* start);

// Adds the methods of `part` to a policy.
Policy combined(Policy policy, const Policy& part);

}  // namespace hysparse::calibration
