#pragma once

#include "hysparse/engine.h"

namespace hysparse {

// These throw an Error that names the first fault.
void validate(const EngineOptions& options);
void validate(const Request& request, const EngineInfo& engine, int64_t bytes_per_token);

}  // namespace hysparse
