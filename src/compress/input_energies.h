#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "hysparse/quantize.h"
#include "hysparse/request.h"

namespace hysparse {

// For each matrix that a model multiplies by, the sum over some samples of the square of each input.
class InputEnergies {
 public:
  // Runs the model. Routed experts are not measured.
  InputEnergies(const EngineOptions& options, const Checkpoint& checkpoint,
                const std::vector<std::vector<Token>>& samples, const QuantizeProgress& progress);

  // Empty if nothing was multiplied by this tensor of the plan.
  std::vector<float> of(const std::string& tensor) const;

 private:
  std::map<std::string, std::vector<double>> sums_;
};

}  // namespace hysparse
