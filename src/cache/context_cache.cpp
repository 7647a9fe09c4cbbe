#include "cache/context_cache.h"

#include <algorithm>
#include <utility>

#include "base/integers.h"

namespace hysparse {
namespace {

constexpr size_t kMaxContexts = 1024;
// Where the last prompt ended, and where its reply did: the next turn continues from one of them.
constexpr size_t kMaxSnapshots = 2;

// Entries of another context, for the prompt's positions from `first` on.
struct Reused {
  int32_t first = 0;
  Extents extents;
  int32_t shift = 0;  // by which their keys must turn
};

// Whether nothing else holds the pages of those whose keys must turn.
bool can_turn_in_place(std::span<const Reused> all) {
  std::unordered_map<int32_t, int64_t> references;
  for (const Reused& reused : all) {
    for (const int32_t page : reused.extents.pages()) ++references[page];
  }
  const auto only_ours = [&](const Extent& extent) {
    return extent.page.use_count() == references[*extent.page];
  };
  return std::ranges::all_of(all, [&](const Reused& reused) {
    return reused.shift == 0 || std::ranges::all_of(reused.extents.list(), only_ours);
  });
}

}  // namespace

ContextCache::ContextCache(int32_t growing_pages, int32_t window_pages, std::optional<int32_t> reach,
                           std::optional<HeadPages> head_pages, int32_t state_slots)
    : head_pages_(std::move(head_pages)),
      growing_(pool_of(PageKind::growing, growing_pages)),
      window_(pool_of(PageKind::window, window_pages)),
      states_(state_slots),
      index_(reach),
      token_limit_(int64_t{4} * growing_pages * kPageSlots) {}

PagePool ContextCache::pool_of(PageKind kind, int32_t pages) {
  return PagePool(pages, [this, kind](int32_t page) {
    if (head_pages_) head_pages_->clear(kind, page);
  });
}

Extents ContextCache::take(PageKind kind, PagePool& pool, int32_t pages) {
  Extents taken = pool.take(pages);
  if (head_pages_) head_pages_->cover(kind, pool.touched_pages());
  return taken;
}

std::vector<Ring> ContextCache::snapshots_for(const std::string& salt, std::span<const Token> tokens,
                                              int32_t last, std::optional<ContextId> spliced_from) const {
  std::vector<Ring> snapshots;
  for (const Hit& prefix : index_.prefixes(salt, tokens)) {
    for (const Ring& snapshot : by_id_.at(prefix.context)->snapshots) {
      if (snapshot.end() > index_.exact(prefix.context) && prefix.context != spliced_from) continue;
      const int32_t end = std::min({snapshot.end(), prefix.length, last});
      if (end >= snapshot.end() - snapshot.spare) snapshots.push_back(snapshot.between(snapshot.start, end));
    }
  }
  return snapshots;
}

std::optional<Placement> ContextCache::place(const std::string& salt, std::span<const Token> tokens,
                                             int32_t reusable, const Spliced& spliced) {
  const auto length = static_cast<int32_t>(tokens.size());
  Placement placement{.known = std::vector<bool>(length), .spliced = total_length(spliced.hits)};
  if (!spliced.hits.empty()) placement.spliced_from = spliced.hits.front().context;
  // The last row runs in any case.
  placement.snapshots = snapshots_for(salt, tokens.first(reusable), length - 1, placement.spliced_from);

  // Holding the reused extents first keeps their pages through the evictions.
  std::vector<Reused> reused;
  int32_t missing = length;
  int32_t moving = 0;
  const auto hold = [&](const Hit& hit, int32_t shift) {
    reused.push_back({hit.first, touch(hit.context).slice(hit.source, hit.length), shift});
    std::fill_n(placement.known.begin() + hit.first, hit.length, true);
    missing -= hit.length;
    moving += shift != 0 ? hit.length : 0;
  };
  for (const Hit& hit : index_.find(salt, tokens.first(reusable))) hold(hit, 0);
  for (const Hit& hit : spliced.hits) hold(hit, spliced.keys_rotate ? hit.shift() : 0);

  std::optional<Extents> fresh = take_growing(ceil_div(missing + moving, kPageSlots));
  // With no room for a copy the earlier context has been evicted, so its entries may be ours alone.
  const bool in_place = !fresh && can_turn_in_place(reused);
  if (in_place) fresh = take_growing(ceil_div(missing, kPageSlots));
  if (!fresh) return std::nullopt;
  int32_t used = 0;
  const auto next_fresh = [&](int32_t count) {
    return fresh->slice(std::exchange(used, used + count), count);
  };
  for (const auto& [first, extents, shift] : reused) {
    placement.extents.append(next_fresh(first - placement.extents.size()));
    const Extents target = shift == 0 || in_place ? extents : next_fresh(extents.size());
    placement.extents.append(target);
    if (shift != 0) placement.moves.push_back({extents, target, shift});
  }
  placement.extents.append(next_fresh(fresh->size() - used));
  return placement;
}

std::optional<Extents> ContextCache::take_growing(int32_t pages) {
  while (growing_.free_pages() < pages && !contexts_.empty()) forget(contexts_.begin());
  if (growing_.free_pages() < pages) return std::nullopt;
  return take(PageKind::growing, growing_, pages);
}

std::optional<Extents> ContextCache::take_window(int32_t pages) {
  for (auto context = contexts_.begin(); window_.free_pages() < pages; ++context) {
    if (context == contexts_.end()) return std::nullopt;
    context->snapshots.clear();
  }
  return take(PageKind::window, window_, pages);
}

bool ContextCache::allocate_heads(PageKind kind, const Extents& extents, const HeadList& heads) {
  if (!head_pages_) return true;
  const std::vector<int32_t> pages = extents.pages();
  const int64_t most_used = head_pages_->capacity() - head_pages_->missing(kind, pages, heads);
  while (head_pages_->used() > most_used && !contexts_.empty()) forget(contexts_.begin());
  if (head_pages_->used() > most_used) return false;
  head_pages_->fill(kind, pages, heads);
  return true;
}

void ContextCache::adopt_exact(Context& context, const Context& other, int32_t common) {
  const int32_t first = index_.exact(context.id);
  const int32_t end = std::min(common, index_.exact(other.id));
  if (end <= first) return;
  Extents extents = other.extents.slice(0, end);
  extents.append(context.extents.slice(end, context.extents.size() - end));
  context.extents = std::move(extents);
  std::erase_if(context.snapshots, [&](const Ring& ring) { return ring.end() > first && ring.end() <= end; });
  index_.set_exact(context.id, end);
}

ContextId ContextCache::keep(const std::string& salt, std::span<const Token> tokens, const Extents& extents,
                             int32_t exact, std::optional<Ring> snapshot, SnapshotChain states) {
  const auto length = static_cast<int32_t>(tokens.size());
  const std::vector<Hit> prefixes = index_.prefixes(salt, tokens);
  const ContextId id = next_id_++;
  const auto added = contexts_.insert(contexts_.end(), {id, extents.slice(0, length), {}, std::move(states)});
  by_id_[id] = added;
  token_count_ += length;
  Context& context = *added;
  if (snapshot) context.snapshots.push_back(std::move(*snapshot));
  index_.insert(id, salt, tokens);
  index_.set_exact(id, std::min(exact, length));
  for (const Hit& prefix : prefixes) adopt_exact(context, *by_id_.at(prefix.context), prefix.length);

  std::vector<Ring> snapshots;
  for (const Hit& prefix : prefixes) {
    const auto older = by_id_.at(prefix.context);
    adopt_exact(*older, context, prefix.length);
    // A context that this one continues has nothing more to offer than its snapshots.
    if (prefix.length < older->extents.size()) continue;
    snapshots.insert(snapshots.end(), older->snapshots.begin(), older->snapshots.end());
    forget(older);
  }
  if (!context.snapshots.empty())
    std::erase_if(snapshots, [&](const Ring& ring) { return ring.end() == length; });
  context.snapshots.insert(context.snapshots.begin(), snapshots.begin(), snapshots.end());
  while (context.snapshots.size() > kMaxSnapshots) context.snapshots.erase(context.snapshots.begin());

  while (contexts_.size() > kMaxContexts || token_count_ > token_limit_) forget(contexts_.begin());
  return id;
}

bool ContextCache::is_spliced(ContextId id) const {
  const auto context = by_id_.find(id);
  return context != by_id_.end() && index_.exact(id) < context->second->extents.size();
}

const Extents& ContextCache::touch(ContextId id) {
  contexts_.splice(contexts_.end(), contexts_, by_id_.at(id));
  return contexts_.back().extents;
}

void ContextCache::forget(Position context) {
  token_count_ -= context->extents.size();
  index_.erase(context->id);
  by_id_.erase(context->id);
  contexts_.erase(context);
}

}  // namespace hysparse
