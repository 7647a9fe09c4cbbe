#include "engine/memory.h"

#include <algorithm>
#include <limits>

#include "base/units.h"
#include "cache/extents.h"
#include "plan/cost.h"

namespace hysparse {
namespace {

// What is free, less the back end's scratch for FFNs and selection, and room for storage to move as it grows.
int64_t usable_bytes(const Backend& backend, const Plan& plan, int chunk_rows) {
  constexpr int64_t kSelectionWords = 16384;  // for each row
  int64_t ffn_words = 0;
  for (const LayerPlan& layer : plan.layers) {
    const FfnPlan& ffn = layer.ffn;
    ffn_words = std::max(ffn_words, int64_t{ffn.routing.chosen} * (plan.hidden + ffn.expert_width) +
                                        int64_t{3} * ffn.dense_width);
  }
  const int64_t scratch = bytes_of(DType::f32, std::max(ffn_words, kSelectionWords) * chunk_rows);
  const int64_t planes = 2 * std::count_if(plan.caches.begin(), plan.caches.end(),
                                           [](const CachePlan& cache) { return cache.grows(); });
  const int64_t free = std::max<int64_t>(0, backend.free_bytes() - scratch) / 20 * 19;
  return free - free / (std::max<int64_t>(planes, 2) + 1);
}

}  // namespace

DType cache_type_for(const EngineOptions& options, DType automatic) {
  return options.kv_dtype == CachePrecision::fp8 ? DType::fp8 : automatic;
}

int32_t snapshot_pages(int window) { return ceil_div(window, kPageSlots) + 3; }

CacheLimits divide_memory(const Backend& backend, const Plan& plan, const EngineOptions& options,
                          int chunk_rows) {
  const DType type = cache_type_for(options, backend.traits().cache_type);
  const int64_t budget = options.memory_bytes > 0 ? std::min(options.memory_bytes, backend.free_bytes())
                                                  : usable_bytes(backend, plan, chunk_rows);
  const int64_t growing_page = kPageSlots * std::max<int64_t>(growing_entry_bytes(plan, type), sizeof(Token));
  const int64_t window_page = kPageSlots * window_entry_bytes(plan, type);
  int64_t sequences = std::min(options.max_batch, chunk_rows);
  int64_t window_pages = 0;
  if (window_page > 0) {
    const int64_t for_step = ceil_div(chunk_rows, kPageSlots);
    const int64_t for_sequence = snapshot_pages(longest_window(plan)) + 2;
    // Windows get up to a quarter of the memory; what running sequences leave of that holds snapshots.
    const int64_t rings =
        std::clamp<int64_t>((budget / 4 / window_page - for_step) / for_sequence, 1, 2 * sequences);
    sequences = std::min(sequences, rings);
    window_pages = for_step + rings * for_sequence;
  }
  const int64_t growing_pages = (budget - window_pages * window_page) / growing_page;
  if (growing_pages < 1) {
    fail(ErrorKind::out_of_memory, "out of memory: the caches need at least ",
         readable_bytes(window_pages * window_page + growing_page), " and have ", readable_bytes(budget));
  }
  constexpr int64_t kMostPages = std::numeric_limits<int32_t>::max() / kPageSlots;
  return {static_cast<int32_t>(std::min(growing_pages, kMostPages)), static_cast<int32_t>(window_pages),
          static_cast<int32_t>(sequences)};
}

}  // namespace hysparse
