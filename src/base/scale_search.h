#pragma once

#include <span>

#include "base/matrix.h"

namespace hysparse {

// Chooses the factors of one row of a matrix of integers with subgroups, so that it loses little, and
// replaces the row's values by what they are in units of those.
void search_factors(Matrix& matrix, int64_t row, std::span<float> values);

}  // namespace hysparse
