#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "plan/demand.h"

namespace hysparse {

// The passes that compute every entry not `known`, and then the outputs from `outputs_from` on. `snapshots`
// are the positions at which complete windows, or the recurrent state, can be had. A pass starts at one of
// them or rebuilds its windows: exactly, or, if the prompt is `spliced`, from one window's rows before its
// own.
std::deque<Demand> plan_passes(const Plan& plan, Prefill schedule, const std::vector<bool>& known,
                               int32_t outputs_from, std::span<const int32_t> snapshots, bool spliced = false,
                               Tiles tiles = {});

}  // namespace hysparse
