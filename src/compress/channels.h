// Taking whole neurons out of the dense FFNs, which leaves an ordinary checkpoint.
#pragma once

#include <span>
#include <vector>

#include "checkpoint/family.h"

namespace hysparse {

// The config.json with the dense FFNs narrower by this share, in steps of 32 neurons.
Json with_narrower_ffns(const ModelConfig& config, double share);

// The `count` neurons whose columns of the down projection add most to its output, ascending.
std::vector<int> strongest_neurons(const Matrix& down, std::span<const float> energies, int count);

// The neurons' rows of a gate or up projection, or their columns of a down projection.
Matrix select_neurons(const Matrix& source, std::span<const int> neurons, bool by_columns,
                      MatrixFormat format);

}  // namespace hysparse
