#pragma once

#include <memory>

#include "backend/cuda/context.h"

namespace hysparse::cuda {

std::unique_ptr<Region> reserve_device(const Context& context, int64_t most_bytes);

}  // namespace hysparse::cuda
