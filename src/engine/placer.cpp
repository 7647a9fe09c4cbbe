#include "engine/placer.h"

#include <algorithm>
#include <utility>

namespace hysparse {
namespace {

// Splicing would have saved much if it had kept this many tokens, and half of those that were computed.
constexpr int32_t kWorthMentioning = 256;

Reuse reuse_for(Reuse wanted, bool exact_after_edits, bool could_splice) {
  if (exact_after_edits) return Reuse::full;
  return wanted == Reuse::splice && could_splice ? Reuse::splice : std::min(wanted, Reuse::prefix);
}

bool keys_rotate(const Plan& plan) {
  return std::ranges::any_of(
      plan.caches, [](const CachePlan& cache) { return cache.grows() && cache.key.rotation != kNoRotation; });
}

}  // namespace

Placer::Placer(const Shared& shared, CacheStorage& storage, DiskCache* disk, const EngineOptions& options,
               bool exact_after_edits)
    : shared_(shared),
      storage_(storage),
      disk_(disk),
      could_splice_(options.reuse != Reuse::off && !exact_after_edits &&
                    std::ranges::any_of(shared.plan.caches, &CachePlan::grows)),
      reuse_(reuse_for(options.reuse, exact_after_edits, could_splice_)),
      margins_{options.splice_seam, options.splice_tail} {}

void Placer::reserve_storage() {
  storage_.reserve(shared_.contexts.growing().touched_slots(), shared_.contexts.window().touched_slots());
}

Placer::Splice Placer::find_splice(Job& job, std::span<const Token> tokens) {
  if (!could_splice_ || !job.may_splice() || (reuse_ != Reuse::splice && missed_splice_ > 0)) return {};
  const StretchIndex& index = shared_.contexts.index();
  const auto length = static_cast<int32_t>(tokens.size());
  Splice splice{index.closest(job.salt(), tokens), false, total_length(index.find(job.salt(), tokens))};
  if (disk_ != nullptr) {
    splice.exact = std::max(splice.exact, total_length(disk_->find(job.salt(), tokens)));
    std::vector<Stretch> saved = disk_->closest(job.salt(), tokens, total_length(splice.stretches));
    splice.saved = !saved.empty();
    if (splice.saved) splice.stretches = std::move(saved);
  }
  margins_.opening = shared_.opening();
  splice.stretches = trim(splice.stretches, margins_, splice.exact, length);
  if (reuse_ == Reuse::splice) return splice;
  const int32_t kept = total_length(splice.stretches);
  if (kept >= std::max(kWorthMentioning, (length - splice.exact) / 2)) missed_splice_ = kept;
  return {};
}

std::optional<Placement> Placer::place(Job& job, bool alone) {
  const auto tokens = std::span(job.tokens()).first(job.reusable());
  const Splice splice = find_splice(job, tokens);
  const auto reusing = [&](int32_t reusable, std::span<const Stretch> spliced) {
    std::optional<Placement> placement =
        shared_.contexts.place(job.salt(), job.tokens(), reusable, {spliced, keys_rotate(shared_.plan)});
    if (placement && !shared_.heads_of(job).furnish(shared_.contexts, placement->extents, 0))
      placement.reset();
    return placement;
  };
  std::optional<Placement> placement =
      reusing(job.reusable(), splice.saved ? std::span<const Stretch>() : splice.stretches);
  // Reused extents can hold more pages than they fill.
  if (!placement && alone) placement = reusing(0, {});
  if (!placement) return placement;
  reserve_storage();
  for (const Move& move : std::exchange(placement->moves, {}))
    storage_.move(move.source.slots(), move.target.slots(), move.shift);
  if (disk_ != nullptr) disk_->load(disk_->find(job.salt(), tokens), *placement, storage_);
  if (splice.saved) splice_saved(splice.stretches, *placement);
  if (placement->spliced > 0) {
    // A saved block may have been damaged, and then leaves a gap.
    const auto known = placement->known.begin();
    placement->exact = static_cast<int32_t>(std::find(known, known + splice.exact, false) - known);
  }
  return placement;
}

void Placer::splice_saved(std::span<const Stretch> stretches, Placement& placement) {
  disk_->load(stretches, placement, storage_);
  for (const Stretch& stretch : stretches) {
    std::vector<int32_t> slots = placement.extents.slice(stretch.first, stretch.length).slots();
    int32_t loaded = 0;
    for (int32_t i = 0; i < stretch.length; ++i) {
      if (placement.known[stretch.first + i]) slots[loaded++] = slots[i];
    }
    slots.resize(loaded);
    if (stretch.shift() != 0) storage_.move(slots, slots, stretch.shift());
    placement.spliced += loaded;
  }
}

}  // namespace hysparse
