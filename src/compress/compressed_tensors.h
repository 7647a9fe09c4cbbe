// The layout of the compressed-tensors library: weights only, with bf16 scales.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "compress/new_weight.h"

namespace hysparse {

// Whether scales go by groups of columns, rather than by rows of any length.
inline bool is_grouped(MatrixFormat format) { return bits_of(format.type) < 8 && format.group % 32 == 0; }

std::vector<SafetensorsWriter::Entry> entries_of(const NewWeight& weight);

void write_weight(SafetensorsWriter& writer, const NewWeight& weight, const Matrix& matrix);

// The `quantization_config` for these weights, beside the tensors that were `kept` as they are.
Json describe_quantization(const std::vector<NewWeight>& weights,
                           const std::vector<SafetensorsWriter::Entry>& kept);

}  // namespace hysparse
