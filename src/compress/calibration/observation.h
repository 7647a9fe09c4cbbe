// What full compute shows of where a model could skip.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "compress/calibration/floats.h"
#include "hysparse/calibrate.h"
#include "plan/policy.h"

namespace hysparse::calibration {

// One token after some number of layers.
struct DepthSample {
  Progress progress;
  float gain = 0;  // the divergence of its prediction there from the final one, in nats
};

struct LayerObservation {
  Floats ffn_inputs;
  // For each KV head: the energy of what reading only the ends changes in the output, and of the output.
  std::vector<double> freezing_errors;
  double output_energy = 0;
  std::vector<std::vector<std::vector<int32_t>>> best_slots;  // [KV head][row], sorted

  // How much of the layer's output comes from what this KV head reads between the ends.
  double reach_of(size_t head) const { return output_energy > 0 ? freezing_errors[head] / output_energy : 0; }
};

struct Observation {
  std::vector<LayerObservation> layers;
  int exit_interval = 0;
  std::map<int, std::vector<DepthSample>> depths;  // by the layers done; the tokens are the same in each
  std::vector<bool> hard;                          // of those tokens
  int range_layer = 0;
  std::vector<Progress> prompt_means;  // there, after each step of each prompt
};

// A plan that is not ordinary shows only its FFNs' inputs.
Observation observe(EngineOptions options, const Plan& plan, const HeadPolicy& ends,
                    std::span<const Passage> passages);

}  // namespace hysparse::calibration
