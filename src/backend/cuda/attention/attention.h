// The attention operations on the GPU. README.md explains the kernels.
#pragma once

#include "backend/cuda/context.h"
#include "backend/operations.h"

namespace hysparse::cuda {

// First does the `rotation`, if any: in the same launch, where it can.
void attend(Context& context, const Attend& op, const RotateStore* rotation = nullptr);
void attend_select(Context& context, const AttendSelect& op);

}  // namespace hysparse::cuda
