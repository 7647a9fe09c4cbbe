#pragma once

#include <string>
#include <vector>

#include "hysparse/quantize.h"
#include "hysparse/request.h"

namespace hysparse {

enum class PrunePattern {
  two_of_four,    // of every four consecutive weights of a row, two stay
  four_of_eight,  // of every eight, four
  channel,        // whole neurons of the FFNs go
  block,          // squares of four by four go
};

struct PruneOptions {
  PrunePattern pattern = PrunePattern::two_of_four;
  double sparsity = 0.5;  // the share of neurons or blocks that go
  bool int4 = false;      // also quantise, in groups of the engine's `quantize.group_size`
  bool dense = false;     // store the zeros too, so that other engines can read the result
};

// Runs the checkpoint `engine.model` on the samples, and copies it to `output` without the weights that
// mattered least. `output` must be absent or empty, and appears whole or not at all. `measuring` counts
// tokens, and `writing` bytes.
HYSPARSE_API void prune_checkpoint(const EngineOptions& engine,
                                   const std::vector<std::vector<Token>>& samples, const std::string& output,
                                   const PruneOptions& options, const QuantizeProgress& measuring = {},
                                   const QuantizeProgress& writing = {});

}  // namespace hysparse
