#pragma once

#include <map>
#include <vector>

#include "base/matrix.h"
#include "hysparse/quantize.h"
#include "hysparse/request.h"

namespace hysparse {

// For each matrix that a model multiplies by, the sum over some samples of the square of each input.
class InputEnergies {
 public:
  // Runs the model. Routed experts are not measured.
  InputEnergies(const EngineOptions& options, const std::vector<std::vector<Token>>& samples,
                const QuantizeProgress& progress);

  // `matrix` is as Checkpoint::read gives it. Empty if nothing was multiplied by it.
  std::vector<float> of(const Matrix& matrix) const;

 private:
  // A back end never learns a weight's name, so matrices go by a hash of their bytes.
  std::map<uint64_t, std::vector<double>> sums_;
};

}  // namespace hysparse
