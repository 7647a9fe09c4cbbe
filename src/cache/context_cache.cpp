#include "cache/context_cache.h"

#include <algorithm>

#include "base/integers.h"

namespace hysparse {
namespace {

constexpr size_t kMaxContexts = 1024;
// Where the last prompt ended, and where its reply did: the next turn continues from one of them.
constexpr size_t kMaxSnapshots = 2;

}  // namespace

std::optional<Placement> ContextCache::place(const std::string& salt, std::span<const Token> tokens,
                                             int32_t reusable) {
  const auto length = static_cast<int32_t>(tokens.size());
  Placement placement{.known = std::vector<bool>(length)};
  for (const Stretch& prefix : index_.prefixes(salt, tokens.first(reusable))) {
    for (const Ring& snapshot : by_id_.at(prefix.context)->snapshots) {
      if (snapshot.end() <= prefix.length) placement.snapshots.push_back(snapshot);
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
  return growing_.take(pages);
}

std::optional<Extents> ContextCache::take_window(int32_t pages) {
  for (auto context = contexts_.begin(); window_.free_pages() < pages; ++context) {
    if (context == contexts_.end()) return std::nullopt;
    context->snapshots.clear();
  }
  return window_.take(pages);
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
