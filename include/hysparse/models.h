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

// The keys of a GGUF as a JSON object, for a program that needs its tokenizer and chat template.
HYSPARSE_API std::string gguf_settings(const std::string& path);

// Shapes that stand in for a checkpoint where no weights are needed.
HYSPARSE_API std::vector<std::string> preset_names();

}  // namespace hysparse
