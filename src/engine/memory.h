#pragma once

#include <cstdint>
#include <optional>

#include "backend/backend.h"
#include "cache/head_pages.h"
#include "plan/policy.h"

namespace hysparse {

// How the memory for caches is divided. Running sequences never lack a window page, or a slot of
// recurrent state.
struct CacheLimits {
  int32_t growing_pages = 0;
  int32_t window_pages = 0;
  int32_t sequences = 0;      // that may run at once
  int32_t context_pages = 0;  // the most of one context
  int32_t state_slots = 0;
  std::optional<HeadPages> head_pages;  // if heads can freeze; they then limit the growing pages in use
};

int chunk_rows_for(const Backend& backend, const Plan& plan, const EngineOptions& options,
                   const Policy& policy);
DType cache_type_for(const EngineOptions& options, DType automatic);

// The most pages that a snapshot of the windows may be spread over.
int32_t snapshot_pages(const Plan& plan);

// Call it once the weights and the workspace are allocated. `kept_prefix` is the policy's.
CacheLimits divide_memory(const Backend& backend, const Plan& plan, const EngineOptions& options,
                          int chunk_rows, int32_t kept_prefix = 0);

}  // namespace hysparse
