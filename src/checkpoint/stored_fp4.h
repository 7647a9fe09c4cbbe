// MXFP4 as gpt-oss and compressed-tensors store it, and NVFP4 as compressed-tensors and ModelOpt do.
#pragma once

#include <optional>

#include "checkpoint/stored_matrix.h"

namespace hysparse {

bool has_mxfp4_blocks(const Safetensors& files, const std::string& name);

// Nothing if the matrix is in another format.
std::optional<StoredMatrix> open_fp4(const Safetensors& files, const std::string& name, MatrixShape shape);

float power_of_two(uint8_t biased_exponent);

}  // namespace hysparse
