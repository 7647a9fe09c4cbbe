#pragma once

#include <string>
#include <vector>

#include "hysparse/error.h"

namespace hysparse {

struct FamilyInfo {
  std::string model_type;  // as in config.json
  std::string models;      // the published models of that type
};

HYSPARSE_API std::vector<FamilyInfo> supported_families();

// Shapes that stand in for a checkpoint where no weights are needed.
HYSPARSE_API std::vector<std::string> preset_names();

}  // namespace hysparse
