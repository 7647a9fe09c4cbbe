// The settings that calibration tries.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/policy_file.h"
#include "compress/calibration/observation.h"

namespace hysparse::calibration {

// A policy takes at most one setting of each.
enum class Part { selection, windows, prefill, depth, ffn };

struct Candidate {
  std::string setting;
  Policy policy;
  double windowed_layers = 0;  // the share that may have a frozen head
};

// One method's settings, each skipping more than the one before.
struct Sweep {
  std::string method;
  Part part = Part::depth;
  std::vector<Candidate> levels;
};

// What the settings are made from.
struct Findings {
  const Plan& plan;
  const Observation& seen;
  int context = 0;           // the longest that they will be tried on
  std::vector<int> anchors;  // all layers that could be, those most needed first
  bool by_neuron = false;    // whether neurons can be skipped
  std::string predictor;     // a path, or empty
};

// Those of all methods that the plan allows, or of the methods that `start` uses. Sweeps that can share
// their prompts, or whose weights lie alike, are neighbours.
std::vector<Sweep> sweeps_for(const Findings& findings, const PolicyFile* start);

// What a frozen head reads in prompts of this length.
HeadPolicy window_for(int context);
// It takes about so many tokens.
SelectionPolicy pooled_selection(std::vector<int> anchors, int tokens);

// Adds the methods of `part` to a policy.
Policy combined(Policy policy, const Policy& part);

}  // namespace hysparse::calibration
