#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "hysparse/error.h"
#include "hysparse/options.h"

namespace hysparse {

// Told how many bytes of weights are written, and of how many. It may throw to give up.
using QuantizeProgress = std::function<void(int64_t done, int64_t total)>;

// Copies the checkpoint folder `model` to `output`, with its projections and experts quantised, in the
// compressed-tensors layout. `output` must be absent or empty, and appears whole or not at all.
HYSPARSE_API void quantize_checkpoint(const std::string& model, const std::string& output,
                                      const WeightFormats& formats, const QuantizeProgress& progress = {});

}  // namespace hysparse
