#pragma once

#include <filesystem>

namespace hysparse {

// Refuses, with what to do, a file or folder that holds a model in a form that is not supported.
void refuse_other_forms(const std::filesystem::path& model);

}  // namespace hysparse
