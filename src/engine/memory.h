#pragma once

#include <cstdint>

#include "backend/backend.h"

namespace hysparse {

// How the memory for caches is divided. Running sequences never lack a window page.
struct CacheLimits {
  int32_t growing_pages = 0;
  int32_t window_pages = 0;
  int32_t sequences = 0;  // that may run at once
};

DType cache_type_for(const EngineOptions& options, DType automatic);

// The most pages that a snapshot of the windows may be spread over.
int32_t snapshot_pages(int window);

// Call it once the weights and the workspace are allocated.
CacheLimits divide_memory(const Backend& backend, const Plan& plan, const EngineOptions& options,
                          int chunk_rows);

}  // namespace hysparse
