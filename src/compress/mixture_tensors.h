// Writing the layout that checkpoint/stored_mixture.h reads.
#pragma once

#include "checkpoint/json.h"
#include "compress/new_weight.h"

namespace hysparse {

std::vector<SafetensorsWriter::Entry> mixture_entries_of(const NewWeight& weight);

void write_mixture_weight(SafetensorsWriter& writer, const NewWeight& weight, const Matrix& matrix);

// The `quantization_config` of a checkpoint with any such weight.
Json describe_mixture();

}  // namespace hysparse
