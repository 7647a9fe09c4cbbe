// The pages of both kinds of cache, and the contexts that earlier requests left in them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "cache/context_index.h"
#include "cache/extents.h"
#include "cache/head_pages.h"
#include "cache/snapshots.h"

namespace hysparse {

// The slots of the window caches from position `start` on. As a sequence advances, pages leave at the front
// and come back at the end.
struct Ring {
  int32_t start = 0;
  Extents extents;
  int32_t spare = 0;  // of a snapshot: the windows are complete this many positions before its end too

  int32_t end() const { return start + extents.size(); }
  Ring between(int32_t first, int32_t last) const {
    return {first, extents.slice(first - start, last - first)};
  }
};

// Entries that are to stand `shift` positions later. The target may be the source.
struct Move {
  Extents source;
  Extents target;
  int32_t shift = 0;
};

// The growing caches' slots for a prompt.
struct Placement {
  Extents extents;              // for every position, and perhaps some more
  std::vector<bool> known;      // for every position, whether its entry is there already...
  std::vector<Move> moves;      // ...once these are made
  std::vector<Ring> snapshots;  // complete windows, each ending at a position of the prompt
  SnapshotChain states;         // likewise, of recurrent state
  int32_t spliced = 0;          // of the known entries, those that are approximate
  // Entries from here on are approximate, or may depend on some that are.
  int32_t exact = std::numeric_limits<int32_t>::max();
  std::optional<ContextId> spliced_from;

  int32_t reused() const { return static_cast<int32_t>(std::count(known.begin(), known.end(), true)); }
};

// Hits of one context to take though they are not exact. They follow all that is.
struct Spliced {
  std::span<const Hit> hits;
  bool keys_rotate = false;  // else even those that have moved are shared as they are
};

class ContextCache {
 public:
  // With `head_pages`, a page has no room for entries until it is given its heads.
  ContextCache(int32_t growing_pages, int32_t window_pages, std::optional<int32_t> reach,
               std::optional<HeadPages> head_pages = std::nullopt, int32_t state_slots = 0);

  const PagePool& growing() const { return growing_; }
  const PagePool& window() const { return window_; }
  const ContextIndex& index() const { return index_; }
  StatePool& states() { return states_; }
  const SnapshotChain& states_of(ContextId id) const { return by_id_.at(id)->states; }
  HeadPages* head_pages() { return head_pages_ ? &*head_pages_ : nullptr; }
  // The memory in use, as so many pages of all heads.
  int32_t used_pages() const {
    return head_pages_ ? head_pages_->used() / head_pages_->heads() : growing_.used_pages();
  }

  // These evict the least recently used contexts as needed, and give nothing if that is not enough.
  // `place` reuses entries of the first `reusable` tokens.
  std::optional<Placement> place(const std::string& salt, std::span<const Token> tokens, int32_t reusable,
                                 const Spliced& spliced = {});
  std::optional<Extents> take_growing(int32_t pages);
  std::optional<Extents> take_window(int32_t pages);
  // Gives their pages a head page for each of these heads.
  bool allocate_heads(PageKind kind, const Extents& extents, const HeadList& heads);

  // Offers the entries of these tokens to later requests, and the windows at their end if they are complete.
  // The first `exact` also replace the approximate ones of other contexts. There must be some tokens.
  ContextId keep(const std::string& salt, std::span<const Token> tokens, const Extents& extents,
                 int32_t exact, std::optional<Ring> snapshot, SnapshotChain states = nullptr);

  void forget_all() {
    while (!contexts_.empty()) forget(contexts_.begin());
  }

  // Whether the context is still here, with approximate entries.
  bool is_spliced(ContextId id) const;
  // Makes it the most recently used.
  const Extents& touch(ContextId id);

 private:
  struct Context {
    ContextId id = 0;
    Extents extents;
    std::vector<Ring> snapshots;  // exact if all entries up to their end are
    SnapshotChain states;
  };
  using Position = std::list<Context>::iterator;

  std::vector<Ring> snapshots_for(const std::string& salt, std::span<const Token> tokens, int32_t last,
                                  std::optional<ContextId> spliced_from) const;
  void adopt_exact(Context& context, const Context& other, int32_t common);
  void forget(Position context);
  PagePool pool_of(PageKind kind, int32_t pages);
  Extents take(PageKind kind, PagePool& pool, int32_t pages);

  std::optional<HeadPages> head_pages_;
  PagePool growing_;
  PagePool window_;
  StatePool states_;
  ContextIndex index_;
  std::list<Context> contexts_;  // least recently used first
  std::unordered_map<ContextId, Position> by_id_;
  ContextId next_id_ = 0;
  int64_t token_count_ = 0;
  int64_t token_limit_;  // contexts share pages but not their tokens, so these need a limit of their own
};

}  // namespace hysparse
