#pragma once

#include <filesystem>

#include "checkpoint/json.h"

namespace hysparse {

// A small YAML file, as the JSON that it stands for.
Json load_yaml(const std::filesystem::path& file);

}  // namespace hysparse
