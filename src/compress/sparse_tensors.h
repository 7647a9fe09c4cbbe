// Writes what checkpoint/stored_sparse.h reads.
#pragma once

#include <vector>

#include "compress/new_weight.h"

namespace hysparse {

std::vector<SafetensorsWriter::Entry> sparse_entries_of(const NewWeight& weight);

void write_sparse_weight(SafetensorsWriter& writer, const NewWeight& weight, const Matrix& matrix);

}  // namespace hysparse
