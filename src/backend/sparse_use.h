#pragma once

#include "backend/views.h"

namespace hysparse {

// Whether a back end stores the matrix without its zeros. Tables are looked up, and an FFN that skips neurons
// has a layout of its own, so those keep them.
inline bool leaves_out_zeros(MatrixFormat format, WeightUse use) {
  return format.sparse() && (use == WeightUse::product || use == WeightUse::gate_up);
}

}  // namespace hysparse
