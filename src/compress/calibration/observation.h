// What full compute shows of where a model could skip.
#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <vector>

#include "compress/calibration/floats.h"
#include "compress/calibration/quiz.h"
#include "engine/loaded_model.h"
#include "plan/policy.h"

namespace hysparse::calibration {

// One token after some number of layers.
struct DepthSample {
  Progress progress;
  float gain = 0;  // the divergence of its prediction there from the final one, in nats
};

// Over some rows: for each KV head, the energy of what a window changes in the output; and that of the
// output.
struct WindowEffect {
  std::vector<double> errors;
  double energy = 0;

  double share_of(size_t head) const { return energy > 0 ? errors[head] / energy : 0; }
};

struct LayerObservation {
  Floats ffn_inputs;
  WindowEffect on_text;
  WindowEffect on_answers;
  std::vector<std::vector<std::vector<int32_t>>> best_slots;  // [KV head][row], sorted

  // How much of the layer's output comes from what this KV head reads outside its window. A head that looks
  // things up may seldom do so in plain text.
  double reach_of(size_t head) const { return std::max(on_text.share_of(head), on_answers.share_of(head)); }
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
Observation observe(const LoadedModel& loaded, const HeadPolicy& ends, std::span<const Quiz> quizzes);

}  // namespace hysparse::calibration
