// The part of a model that makes the growing caches' entries, and so must see every row of a prompt.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "plan/demand.h"

namespace hysparse {

// The rows for the entries of positions [first, end), with no windows at hand and no outputs.
Demand entry_demand(const Plan& plan, int32_t first, int32_t end);

// How many rows before an entry's own it takes to compute it. Nothing if a layer on the way reads a growing
// cache. Unlike `entry_reach`, it lets entries depend on their position.
std::optional<int32_t> entry_overlap(const Plan& plan);

// The names of the tensors that those rows use.
std::set<std::string> entry_tensors(const Plan& plan);

}  // namespace hysparse
