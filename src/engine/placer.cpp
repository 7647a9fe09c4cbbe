#include "engine/placer.h"

#include <algorithm>
#include <utility>

#include "engine/resumption.h"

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
  storage_.states().reserve(shared_.contexts.states().touched());
}

Placer::Splice Placer::find_splice(Job& job, std::span<const Token> tokens) {
  if (!could_splice_ || !job.may_splice() || (reuse_ != Reuse::splice && missed_splice_ > 0)) return {};
  const ContextIndex& index = shared_.contexts.index();
  const auto length = static_cast<int32_t>(tokens.size());
  Splice splice{index.closest(job.salt(), tokens), false, total_length(index.find(job.salt(), tokens))};
  if (disk_ != nullptr) {
    splice.exact = std::max(splice.exact, total_length(disk_->find(job.salt(), tokens)));
    std::vector<Hit> saved = disk_->closest(job.salt(), tokens, total_length(splice.hits));
    splice.saved = !saved.empty();
    if (splice.saved) splice.hits = std::move(saved);
  }
  margins_.kept_prefix = shared_.kept_prefix();
  splice.hits = trim(splice.hits, margins_, splice.exact, length);
  if (reuse_ == Reuse::splice) return splice;
  const int32_t kept = total_length(splice.hits);
  if (kept >= std::max(kWorthMentioning, (length - splice.exact) / 2)) missed_splice_ = kept;
  return {};
}

std::optional<Import> Placer::place(const std::shared_ptr<Job>& job, bool alone) {
  auto tokens = std::span(job->tokens()).first(job->reusable());
  Splice splice = find_splice(*job, tokens);
  // An entry depends on the rest of its tile, so only whole ones are the same.
  const Tiles tiles = job->tiles();
  const auto whole_tiles = [&](const auto& index) {
    if (tiles.begin == tiles.end) return tokens;
    return tokens.first(tiles.start_of(total_length(index.find(job->salt(), tokens))));
  };
  splice.exact = tiles.start_of(splice.exact);
  std::optional<Resumption> resumption;
  if (!shared_.plan.recurrent.empty()) {
    resumption.emplace(shared_.contexts, storage_.states(), disk_, *job);
    resumption->splice(splice.hits, splice.saved);
    tokens = tokens.first(resumption->exact());
    splice.exact = resumption->exact();
  }
  const auto spliced_from = [&](bool disk) {
    return std::span(splice.hits).first(splice.saved == disk ? splice.hits.size() : 0);
  };
  const auto reusing = [&](int32_t reusable, std::span<const Hit> spliced) {
    std::optional<Placement> placement =
        shared_.contexts.place(job->salt(), job->tokens(), reusable, {spliced, keys_rotate(shared_.plan)});
    if (placement && !shared_.heads_of(*job).allocate_heads(shared_.contexts, placement->extents, 0))
      placement.reset();
    return placement;
  };
  std::optional<Placement> placement =
      reusing(static_cast<int32_t>(whole_tiles(shared_.contexts.index()).size()), spliced_from(false));
  // Reused extents can hold more pages than they fill.
  if (!placement && alone) placement = reusing(0, {});
  if (!placement) return std::nullopt;
  reserve_storage();
  for (const Move& move : std::exchange(placement->moves, {}))
    storage_.move(move.source.slots(), move.target.slots(), move.shift);
  placement->exact = splice.exact;
  if (resumption) placement->states = resumption->commit();
  std::deque<BlockRead> reads;
  if (disk_ != nullptr)
    reads = disk_->plan_reads(disk_->find(job->salt(), whole_tiles(*disk_)), spliced_from(true),
                              placement->known);
  return Import(job, std::move(*placement), disk_, std::move(reads));
}

}  // namespace hysparse
