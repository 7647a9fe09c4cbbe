// The layout of matrices with subgroups, which docs/formats.md defines.
#pragma once

#include "checkpoint/stored_matrix.h"

namespace hysparse {

// Of a `quantization_config`.
constexpr const char* kMixtureMethod = "hysparse";
constexpr int kMixtureVersion = 1;

inline bool has_mixture_codes(const Safetensors& files, const std::string& name) {
  return files.has(name + "_codes");
}

StoredMatrix open_mixture_codes(const Safetensors& files, const std::string& name, MatrixShape shape);

}  // namespace hysparse
