#pragma once

#include <string>
#include <vector>

#include "checkpoint/json.h"

namespace hysparse {

// A model's shape without its weights, for costs and timings.
struct Preset {
  std::string name;
  Json config;
};

std::vector<Preset> presets();

}  // namespace hysparse
