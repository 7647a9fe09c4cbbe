#include "engine/memory.h"

#include <algorithm>
#include <limits>

#include "base/units.h"
#include "cache/extents.h"
#include "plan/cost.h"

namespace hysparse {
namespace {

// The back end's, for FFNs and selection.
int64_t scratch_bytes(const Plan& plan, int chunk_rows) {
  constexpr int64_t kSelectionWords = 16384;  // for each row
  int64_t ffn_words = 0;
  for (const LayerPlan& layer : plan.layers) {
    const FfnPlan ffn = layer.ffn();
    ffn_words = std::max(ffn_words, int64_t{ffn.routing.chosen} * (plan.hidden + ffn.expert_width) +
                                        int64_t{3} * ffn.dense_width);
  }
  return bytes_of(DType::f32, std::max(ffn_words, kSelectionWords) * chunk_rows);
}

int64_t usable_bytes(const Backend& backend, const Plan& plan, int chunk_rows) {
  const int64_t free = std::max<int64_t>(0, backend.free_bytes() - scratch_bytes(plan, chunk_rows));
  // The host's memory also holds prompts and replies, and a workspace that counts only once it is touched.
  constexpr int64_t kHostReserve = int64_t{1} << 30;
  const int64_t reserve = backend.traits().device == Device::cuda ? 0 : std::min(free / 2, kHostReserve);
  return free - std::max(reserve, free / 16);
}

constexpr int64_t kMostPages = std::numeric_limits<int32_t>::max() / kPageSlots;

// Pages that lack frozen heads take fewer head pages, so there can be more of them.
void divide_into_head_pages(int heads, int32_t kept_prefix, CacheLimits& limits) {
  constexpr int64_t kMostGain = 8;
  const int64_t whole_pages = std::min<int64_t>(limits.growing_pages, kMostPages / heads);
  limits.head_pages.emplace(heads, whole_pages * heads);
  limits.growing_pages = static_cast<int32_t>(std::min(kMostGain * whole_pages, kMostPages));
  // The kept prefix can be in a window too.
  limits.context_pages =
      static_cast<int32_t>(std::max(whole_pages - ceil_div(kept_prefix, kPageSlots), whole_pages / 2));
}

}  // namespace

int chunk_rows_for(const Backend& backend, const Plan& plan, const EngineOptions& options,
                   const Policy& policy) {
  const BackendTraits& traits = backend.traits();
  // A step must hold a whole tile, beside the rows that decode.
  if (options.chunk_size > 0) return std::max(options.chunk_size, policy.prefill ? 2 * kTileRows : 0);
  if (traits.device != Device::cuda) return traits.chunk_rows;
  // A policy takes some memory for scratch, and perhaps for a predictor. A GPU's steps are so large that
  // halving them more than makes up for it.
  int rows = traits.chunk_rows / (policy.skips() ? 2 : 1);
  // On a card that the weights nearly fill, steps give way to the caches. The workspace is about half the
  // scratch.
  constexpr int kFewestRows = 1024;
  const int64_t free = backend.free_bytes();
  const int64_t wanted = cache_bytes(plan, cache_type_for(options, traits.cache_type), options.max_context) +
                         2 * recurrent_bytes(plan);
  const int64_t spare = std::min(free / 4, free - free / 16 - wanted);
  while (rows > kFewestRows && scratch_bytes(plan, rows) * 3 / 2 > spare) rows /= 2;
  return rows;
}

DType cache_type_for(const EngineOptions& options, DType automatic) {
  return options.kv_dtype == CachePrecision::fp8 ? DType::fp8 : automatic;
}

int32_t snapshot_pages(const Plan& plan) {
  return ceil_div(longest_window(plan) + window_slack(plan), kPageSlots) + 3;
}

CacheLimits divide_memory(const Backend& backend, const Plan& plan, const EngineOptions& options,
                          int chunk_rows, int32_t kept_prefix) {
  const DType type = cache_type_for(options, backend.traits().cache_type);
  const int64_t budget = options.memory_bytes > 0 ? std::min(options.memory_bytes, backend.free_bytes())
                                                  : usable_bytes(backend, plan, chunk_rows);
  const int64_t growing_page = kPageSlots * std::max<int64_t>(growing_entry_bytes(plan, type), sizeof(Token));
  const int64_t window_page = kPageSlots * window_entry_bytes(plan, type);
  int64_t sequences = std::min(options.max_batch, chunk_rows);
  int64_t window_pages = 0;
  if (longest_window(plan) > 0) {
    const int64_t for_step = ceil_div(chunk_rows, kPageSlots);
    const int64_t for_sequence = snapshot_pages(plan) + 2;
    // Windows get up to a quarter of the memory; what running sequences leave of that holds snapshots.
    const int64_t affordable = window_page > 0 ? budget / 4 / window_page : kMostPages;
    const int64_t rings = std::clamp<int64_t>((affordable - for_step) / for_sequence, 1, 2 * sequences);
    sequences = std::min(sequences, rings);
    window_pages = for_step + rings * for_sequence;
  }
  int64_t state_slots = 0;
  if (const int64_t state = recurrent_bytes(plan); state > 0) {
    // States get a third of the memory, or what a context of the size asked for leaves. What running
    // sequences leave of that holds snapshots.
    constexpr int64_t kMostStates = 2048;
    const int64_t for_sequence = plan.drafter ? 3 : 2;
    state_slots = std::clamp(
        std::min(budget / 3, budget - ceil_div(options.max_context, kPageSlots) * growing_page) / state,
        for_sequence, std::max(kMostStates, for_sequence * sequences));
    sequences = std::min(sequences, state_slots / for_sequence);
  }
  const int64_t fixed = window_pages * window_page + state_slots * recurrent_bytes(plan);
  const auto growing_pages =
      static_cast<int32_t>(std::clamp<int64_t>((budget - fixed) / growing_page, 0, kMostPages));
  CacheLimits limits{growing_pages, static_cast<int32_t>(window_pages), static_cast<int32_t>(sequences),
                     growing_pages, static_cast<int32_t>(state_slots)};
  if (const int heads = heads_in_head_pages(plan); heads > 0)
    divide_into_head_pages(heads, kept_prefix, limits);
  if (limits.context_pages < 1) {
    const int64_t least_pages = limits.head_pages && kept_prefix > 0 ? 2 : 1;
    fail(ErrorKind::out_of_memory, "out of memory: the caches need at least ",
         readable_bytes(fixed + least_pages * growing_page), " and have ", readable_bytes(budget));
  }
  return limits;
}

}  // namespace hysparse
