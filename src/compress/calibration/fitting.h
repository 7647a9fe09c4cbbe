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

// This share of all KV heads, or all those of this share of the layers: the ones that a window changes least.
HeadsByLayer most_local_heads(const Observation& seen, double share);
HeadsByLayer most_local_layers(const Observation& seen, double share);

// Those that could be anchors.
std::vector<int> selecting_layers(const Observation& seen);
// For each KV head of the other layers, the one of its anchor whose best tokens are most like its own.
HeadsByLayer map_heads(const Observation& seen, const std::vector<int>& anchors);

CalibratedRange fit_range(const Observation& seen);

// Fits a low-rank stand-in for each gate matrix, and writes them as a policy's `predictor`.
void write_predictors(const Observation& seen, const Plan& plan, const Checkpoint& checkpoint,
                      Backend& backend, const std::filesystem::path& path);

}  // namespace hysparse::calibration
