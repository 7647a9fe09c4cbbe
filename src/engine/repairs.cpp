#include "engine/repairs.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace hysparse {

int64_t Repairs::count() const {
  return std::ranges::count_if(entries_,
                               [&](const Entry& entry) { return contexts_.is_spliced(entry.context); });
}

void Repairs::add(ContextId context, Job& job) {
  std::erase_if(entries_, [&](const Entry& entry) { return !contexts_.is_spliced(entry.context); });
  Entry& entry = entries_.emplace_back(Entry{context, job.salt(), job.message_ends()});
  // Only entries that no later prompt's length changes are shared, so any longer prompt gives them again.
  if (job.record() != nullptr)
    entry.record = {std::numeric_limits<int32_t>::max(), job.record()->frozen_heads, job.tiles()};
}

void Repairs::drop(ContextId context) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.context == context; });
}

std::shared_ptr<Job> Repairs::next() {
  for (; !entries_.empty(); entries_.pop_back()) {
    Entry& entry = entries_.back();
    if (!contexts_.is_spliced(entry.context)) continue;
    const int32_t exact = contexts_.index().exact(entry.context);
    // The slice must fit beside the context, which is then the last that it would evict.
    const int64_t room = int64_t{context_pages_ - contexts_.touch(entry.context).pieces()} * kPageSlots;
    if (std::exchange(entry.tried_from, exact) == exact || room <= 0) continue;
    const std::span<const Token> tokens = contexts_.index().tokens(entry.context);
    const auto most =
        static_cast<int32_t>(std::min(std::ssize(tokens), exact + std::min<int64_t>(slice_tokens_, room)));
    const int32_t end = entry.record ? entry.record->tiles.start_of(most) : most;
    return std::make_shared<Job>(tokens.first(end), entry.salt, entry.record, entry.message_ends);
  }
  return nullptr;
}

void Repairs::note_interruption() {
  if (!entries_.empty()) entries_.back().tried_from.reset();
}

}  // namespace hysparse
