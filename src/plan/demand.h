// Which rows each layer must compute, found by walking back from what is wanted.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "hysparse/options.h"
#include "plan/plan.h"
#include "plan/tiles.h"

namespace hysparse {

// What one pass over a sequence must produce. Each range runs to `end`, and is empty if it starts there.
struct Goal {
  int32_t resume = 0;        // windows and recurrent state are at hand here; not after either range's start
  int32_t entries_from = 0;  // of the growing caches
  int32_t outputs_from = 0;  // logits
  int32_t end = 0;
  Tiles tiles;  // no stage starts within one, unless at `resume`
};

// A layer's work in three stages, each needing a suffix of the rows of the one before.
template <typename T>
struct Stages {
  T input{};   // mix and normalise the input, and project the growing caches' entries from it
  T window{};  // project window entries, or advance a recurrent state
  T query{};   // finish the mixer, and run the other sublayers
};

// The first position of every stage. They never decrease from one stage to the next.
struct Demand {
  Goal goal;
  std::vector<Stages<int32_t>> layers;

  int32_t start() const { return layers.front().input; }
  // The rows from `reader` on read so many entries each, of a window that this layer's input feeds.
  void need_window(int source, int32_t reader, int window);
};

Demand demand_of(const Plan& plan, Prefill schedule, const Goal& goal);

// How many tokens before its own a growing cache's entry depends on. Nothing if it depends on all of them,
// or on its position.
std::optional<int32_t> entry_reach(const Plan& plan);

// 0 if there are no windows.
int longest_window(const Plan& plan);
// Tokens kept beyond that, so that a request can branch off near the end. Only frozen heads' windows allow
// it.
int window_slack(const Plan& plan);

}  // namespace hysparse
