#include "cache/extents.h"

#include <algorithm>
#include <numeric>

namespace hysparse {

void Extents::append(Extent extent) {
  size_ += extent.length;
  if (!extents_.empty() && extents_.back().page == extent.page &&
      extents_.back().offset + extents_.back().length == extent.offset) {
    extents_.back().length += extent.length;
  } else {
    extents_.push_back(std::move(extent));
  }
}

void Extents::append(const Extents& more) {
  for (const Extent& extent : more.extents_) append(extent);
}

Extents Extents::slice(int32_t first, int32_t count) const {
  Extents part;
  for (auto extent = extents_.begin(); extent != extents_.end() && part.size_ < count; ++extent) {
    const int32_t skipped = std::min(first, extent->length);
    first -= skipped;
    const int32_t length = std::min(extent->length - skipped, count - part.size_);
    if (length > 0) part.append({extent->page, extent->offset + skipped, length});
  }
  return part;
}

std::vector<int32_t> Extents::slots() const {
  std::vector<int32_t> slots(size_);
  auto next = slots.begin();
  for (const Extent& extent : extents_) {
    std::iota(next, next + extent.length, *extent.page * kPageSlots + extent.offset);
    next += extent.length;
  }
  return slots;
}

std::vector<int32_t> Extents::pages() const {
  std::vector<int32_t> pages;
  for (const Extent& extent : extents_) pages.push_back(*extent.page);
  return pages;
}

Extents PagePool::take(int32_t pages) {
  const auto give_back = [this](const int32_t* page) {
    pages_.give_back(*page);
    if (on_return_) on_return_(*page);
    delete page;
  };
  Extents taken;
  for (int32_t i = 0; i < pages; ++i) taken.append({{new int32_t(pages_.take()), give_back}, 0, kPageSlots});
  return taken;
}

}  // namespace hysparse
