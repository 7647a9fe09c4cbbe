// The attention operations on the GPU. docs/cuda-attention.md explains the kernels.
#pragma once

#include "backend/cuda/context.h"
#include "backend/operations.h"

namespace hysparse::cuda {

void attend(Context& context, const Attend& op);
void attend_select(Context& context, const AttendSelect& op);

}  // namespace hysparse::cuda
