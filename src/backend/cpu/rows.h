#pragma once

#include <cmath>

#include "backend/cpu/kernels.h"

namespace hysparse::cpu {

inline float* row_of(const Rows& rows, int64_t row) { return rows.as<float>() + row * rows.cols; }

inline float inverse_rms(const Kernels& kernels, const float* values, int size, float epsilon) {
  return 1 / std::sqrt(kernels.sum_of_squares(values, size) / static_cast<float>(size) + epsilon);
}

}  // namespace hysparse::cpu
