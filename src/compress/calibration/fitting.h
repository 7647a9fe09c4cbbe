// From what was observed to the settings of each method.
#pragma once

#include <filesystem>

#include "checkpoint/checkpoint.h"
#include "compress/calibration/observation.h"

namespace hysparse::calibration {

// A dynamic depth with its estimates and its least number of layers, but no threshold yet.
DepthPolicy fit_depth(const Observation& seen);

struct Exits {
  double layers = 0;      // the mean that a token goes through
  double confidence = 0;  // of those that leave: the geometric mean, which a few sure ones do not raise
};

Exits simulate_exits(const Observation& seen, const DepthPolicy& depth);
// The threshold at which tokens go through this many layers on average.
float gain_for(const Observation& seen, DepthPolicy depth, double layers);

// This share of all KV heads: those whose output changes least when they are frozen.
HeadsByLayer most_local_heads(const Observation& seen, double share);

// The anchors, and the heads of theirs, whose best tokens are most like those of the layers after them.
SelectionPolicy fit_selection(const Observation& seen, int anchor_count);

CalibratedRange fit_range(const Observation& seen);

// Fits a low-rank stand-in for each gate matrix, and writes them as a policy's `predictor`.
void write_predictors(const Observation& seen, const Plan& plan, const Checkpoint& checkpoint,
                      Backend& backend, const std::filesystem::path& path);

}  // namespace hysparse::calibration
