// Integers packed into words, with zero points and reordered columns: AWQ, GPTQ and compressed-tensors.
#pragma once

#include "checkpoint/stored_matrix.h"

namespace hysparse {

// Whether the matrix is stored as AWQ and GPTQ do it.
bool has_qweight(const Safetensors& files, const std::string& name);

StoredMatrix open_qweight(const Safetensors& files, const QuantizationScheme& scheme, const std::string& name,
                          MatrixShape shape);

// The `pack-quantized` layout, whose scales are `scales()` for each row and `group` of columns.
StoredMatrix open_packed(const Safetensors& files, const std::string& name, MatrixShape shape, int group,
                         std::function<std::vector<float>()> scales);

}  // namespace hysparse
