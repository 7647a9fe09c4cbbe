#include "cache/context_cache.h"

#include <algorithm>

#include "base/integers.h"

namespace hysparse {
namespace {

constexpr size_t kMaxContexts = 1024;
// Where the last prompt ended, and where its reply did: the next turn continues from one of them.
constexpr size_t kMaxSnapshots = 2;

}  // namespace

ContextCache::ContextCache(int32_t growing_pages, int32_t window_pages, std::optional<int32_t> reach,
                           std::optional<Cells> cells)
    : cells_(std::move(cells)),
      growing_(pool_of(PageKind::growing, growing_pages)),
      window_(pool_of(PageKind::window, window_pages)),
      index_(reach),
      token_limit_(int64_t{4} * growing_pages * kPageSlots) {}

PagePool ContextCache::pool_of(PageKind kind, int32_t pages) {
  return PagePool(pages, [this, kind](int32_t page) {
    if (cells_) cells_->clear(kind, page);
  });
}

Extents ContextCache::take(PageKind kind, PagePool& pool, int32_t pages) {
  Extents taken = pool.take(pages);
  if (cells_) cells_->cover(kind, pool.touched_pages());
  return taken;
}

std::optional<Placement> ContextCache::place(const std::string& salt, std::span<const Token> tokens,
                                             int32_t reusable) {
  const auto length = static_cast<int32_t>(tokens.size());
  Placement placement{.known = std::vector<bool>(length)};
  for (const Stretch& prefix : index_.prefixes(salt, tokens.first(reusable))) {
    for (const Ring& snapshot : by_id_.at(prefix.context)->snapshots) {
      // The last row runs in any case.
      const int32_t end = std::min({snapshot.end(), prefix.length, length - 1});
      if (end >= snapshot.end() - snapshot.spare)
        placement.snapshots.push_back(snapshot.between(snapshot.start, end));
    }
  }
  // Holding the reused extents first keeps their pages through the evictions.
  std::vector<std::pair<int32_t, Extents>> reused;
  int32_t missing = length;
  for (const Stretch& stretch : index_.find(salt, tokens.first(reusable))) {
    reused.emplace_back(stretch.first, use(stretch.context).extents.slice(stretch.source, stretch.length));
    std::fill_n(placement.known.begin() + stretch.first, stretch.length, true);
    missing -= stretch.length;
  }
  const std::optional<Extents> fresh = take_growing(ceil_div(missing, kPageSlots));
  if (!fresh) return std::nullopt;
  int32_t used = 0;
  for (const auto& [first, extents] : reused) {
    const int32_t gap = first - placement.extents.size();
    placement.extents.append(fresh->slice(used, gap));
    placement.extents.append(extents);
    used += gap;
  }
  placement.extents.append(fresh->slice(used, fresh->size() - used));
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

bool ContextCache::furnish(PageKind kind, const Extents& extents, const HeadList& heads) {
  if (!cells_) return true;
  const std::vector<int32_t> pages = extents.pages();
  const int64_t most_used = cells_->capacity() - cells_->missing(kind, pages, heads);
  while (cells_->used() > most_used && !contexts_.empty()) forget(contexts_.begin());
  if (cells_->used() > most_used) return false;
  cells_->fill(kind, pages, heads);
  return true;
}

void ContextCache::keep(const std::string& salt, std::span<const Token> tokens, const Extents& extents,
                        std::optional<Ring> snapshot) {
  const auto length = static_cast<int32_t>(tokens.size());
  if (length == 0) return;
  Context context{next_id_++, extents.slice(0, length)};
  // A context that this one continues has nothing more to offer than its snapshots.
  for (const Stretch& prefix : index_.prefixes(salt, tokens)) {
    const auto older = by_id_.at(prefix.context);
    if (prefix.length < older->extents.size()) continue;
    context.snapshots.insert(context.snapshots.end(), older->snapshots.begin(), older->snapshots.end());
    forget(older);
  }
  if (snapshot) {
    std::erase_if(context.snapshots, [&](const Ring& ring) { return ring.end() == length; });
    context.snapshots.push_back(std::move(*snapshot));
  }
  while (context.snapshots.size() > kMaxSnapshots) context.snapshots.erase(context.snapshots.begin());

  index_.insert(context.id, salt, tokens);
  token_count_ += length;
  const auto added = contexts_.insert(contexts_.end(), std::move(context));
  by_id_[added->id] = added;
  while (contexts_.size() > kMaxContexts || token_count_ > token_limit_) forget(contexts_.begin());
}

ContextCache::Context& ContextCache::use(ContextId id) {
  contexts_.splice(contexts_.end(), contexts_, by_id_.at(id));
  return contexts_.back();
}

void ContextCache::forget(Position context) {
  token_count_ -= context->extents.size();
  index_.erase(context->id);
  by_id_.erase(context->id);
  contexts_.erase(context);
}

}  // namespace hysparse
