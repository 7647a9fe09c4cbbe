#pragma once

#include <memory>

#include "backend/backend.h"

namespace hysparse::cuda {

std::unique_ptr<Region> reserve_device(int64_t most_bytes);

}  // namespace hysparse::cuda
