// INT4 without a group size: four to six bits for each matrix, within the size of llama.cpp's Q4_K_M.
#pragma once

#include "plan/tensors.h"

namespace hysparse {

// Sets each tensor's `mixed`.
void choose_mixture(const Plan& plan, std::vector<TensorSpec>& tensors);

}  // namespace hysparse
