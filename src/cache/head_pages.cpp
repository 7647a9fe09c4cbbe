#include "cache/head_pages.h"

#include <algorithm>
#include <utility>

#include "backend/views.h"

namespace hysparse {

int heads_in_head_pages(const Plan& plan) {
  if (std::ranges::none_of(plan.caches, &CachePlan::recent)) return 0;
  int heads = 0;
  for (const CachePlan& cache : plan.caches) heads += cache.grows() ? cache.heads : 0;
  return heads;
}

std::span<int32_t> HeadPages::Table::change(size_t first, size_t count) {
  changed_from = changed_from < changed_to ? std::min(changed_from, first) : first;
  changed_to = std::max(changed_to, first + count);
  return std::span(head_pages).subspan(first, count);
}

void HeadPages::cover(PageKind kind, int32_t pages) {
  Table& table = table_of(kind);
  const size_t size = table.head_pages.size();
  const size_t needed = static_cast<size_t>(pages) * heads_;
  if (needed <= size) return;
  table.head_pages.resize(needed, kNoHeadPage);
  table.change(size, needed - size);
}

int64_t HeadPages::missing(PageKind kind, std::span<const int32_t> pages, const HeadList& heads) const {
  int64_t count = 0;
  for (const int64_t page : pages) {
    for (const int32_t head : heads) count += table(kind)[page * heads_ + head] == kNoHeadPage ? 1 : 0;
  }
  return count;
}

void HeadPages::fill(PageKind kind, std::span<const int32_t> pages, const HeadList& heads) {
  for (const int64_t page : pages) {
    for (const int32_t head : heads) {
      if (table(kind)[page * heads_ + head] != kNoHeadPage) continue;
      table_of(kind).change(page * heads_ + head, 1).front() = head_pages_.take();
    }
  }
}

void HeadPages::clear(PageKind kind, int32_t page) {
  for (int32_t& head_page : table_of(kind).change(static_cast<size_t>(page) * heads_, heads_)) {
    if (head_page != kNoHeadPage) head_pages_.give_back(std::exchange(head_page, kNoHeadPage));
  }
}

std::span<const int32_t> HeadPages::take_changes(PageKind kind) {
  Table& table = table_of(kind);
  const size_t first = std::exchange(table.changed_from, 0);
  return std::span(table.head_pages).subspan(first, std::exchange(table.changed_to, 0) - first);
}

}  // namespace hysparse
