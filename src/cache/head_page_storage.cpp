#include "cache/head_page_storage.h"

#include <cstring>

#include "cache/extents.h"

namespace hysparse {

HeadPageStorage::HeadPageStorage(Backend& backend, const Plan& plan, DType type, HeadPages& head_pages,
                                 int64_t growing_limit, int64_t window_limit)
    : backend_(backend), head_pages_(head_pages), type_(type) {
  for (const CachePlan& cache : plan.caches) {
    if (!cache.grows()) continue;
    heads_.push_back(cache.heads);
    planes_[0].entry_bytes = bytes_of(type, cache.key.dim);
    planes_[1].entry_bytes = bytes_of(type, cache.value.dim);
  }
  for (Plane& plane : planes_)
    plane.region = backend.reserve(plane.entry_bytes * kPageSlots * head_pages.capacity());
  const auto row_bytes = static_cast<int64_t>(head_pages.heads() * sizeof(int32_t));
  tables_ = {backend.reserve(growing_limit / kPageSlots * row_bytes),
             backend.reserve(window_limit / kPageSlots * row_bytes)};
}

CacheView HeadPageStorage::view(const CachePlan& cache, int first_head) const {
  const auto table = [&](PageKind kind) {
    return reinterpret_cast<const int32_t*>(tables_.at(static_cast<size_t>(kind))->data()) + first_head;
  };
  return {.keys = planes_[0].region->data(),
          .values = planes_[1].region->data(),
          .type = type_,
          .heads = cache.heads,
          .key_dim = cache.key.dim,
          .value_dim = cache.value.dim,
          .slots = int64_t{head_pages_.capacity()} * kPageSlots,
          .head_pages = table(PageKind::growing),
          .recent_head_pages = cache.recent > 0 ? table(PageKind::window) : nullptr,
          .head_page_stride = head_pages_.heads()};
}

void HeadPageStorage::reserve(bool all) {
  // With only two planes, growing is quick, and needs little headroom.
  constexpr int64_t kHeadroomPages = 8;
  const int64_t needed = all ? head_pages_.capacity() : head_pages_.touched();
  if (needed > reserved_) {
    const int64_t head_pages = needed + needed / 16 + kHeadroomPages * head_pages_.heads();
    for (const Plane& plane : planes_) plane.region->extend(head_pages * kPageSlots * plane.entry_bytes);
    reserved_ = head_pages;
  }
  for (const PageKind kind : {PageKind::growing, PageKind::window}) {
    const auto table = std::as_bytes(head_pages_.table(kind));
    Region& copy = *tables_.at(static_cast<size_t>(kind));
    // First, since it can fail.
    if (size_t& extended = table_bytes_.at(static_cast<size_t>(kind)); table.size() > extended) {
      copy.extend(std::ssize(table));
      extended = table.size();
    }
    const auto changes = std::as_bytes(head_pages_.take_changes(kind));
    if (changes.empty()) continue;
    backend_.upload(copy.data() + (changes.data() - table.data()), changes.data(), std::ssize(changes));
  }
}

// Calls move(a copy of an entry, its offset in the saved form, bytes). Copies are made a page at a time,
// since a page's head pages are mostly consecutive, and go back if `move` changes them.
template <typename Move>
void HeadPageStorage::for_each_entry(std::span<const int32_t> slots, int64_t first, int64_t count,
                                     bool changes, Move move) const {
  const int64_t head_bytes = planes_[0].entry_bytes + planes_[1].entry_bytes;
  std::vector<std::byte> page(head_pages_.heads() * head_bytes * kPageSlots);
  for (int64_t begin = 0, end = 0; begin < std::ssize(slots); begin = end) {
    const int64_t number = slots[begin] / kPageSlots;
    while (end < std::ssize(slots) && slots[end] / kPageSlots == number) ++end;
    const auto head_pages =
        head_pages_.table(PageKind::growing).subspan(number * head_pages_.heads(), head_pages_.heads());
    int64_t earlier_bytes = 0;  // of a head, in the planes before this one
    for (const Plane& plane : planes_) {
      const int64_t head_page_bytes = plane.entry_bytes * kPageSlots;
      const auto stored = [&](int64_t head) {
        return plane.region->data() + head_pages[head] * head_page_bytes;
      };
      for_each_consecutive(head_pages, [&](int64_t head, int64_t run) {
        backend_.download(&page[head * head_page_bytes], stored(head), run * head_page_bytes);
      });
      int64_t first_head = 0;
      for (const int64_t heads : heads_) {
        const int64_t offset = (first_head * head_bytes + heads * earlier_bytes) * count;
        for (int64_t head = 0; head < heads; ++head) {
          for (int64_t i = begin; head_pages[first_head + head] != kNoHeadPage && i < end; ++i) {
            move(&page[(first_head + head) * head_page_bytes + slots[i] % kPageSlots * plane.entry_bytes],
                 offset + ((first + i) * heads + head) * plane.entry_bytes, plane.entry_bytes);
          }
        }
        first_head += heads;
      }
      earlier_bytes += plane.entry_bytes;
      if (!changes) continue;
      for_each_consecutive(head_pages, [&](int64_t head, int64_t run) {
        backend_.upload(stored(head), &page[head * head_page_bytes], run * head_page_bytes);
      });
    }
  }
}

void HeadPageStorage::read(std::span<const int32_t> slots, std::span<std::byte> bytes) const {
  for_each_entry(slots, 0, std::ssize(slots), false,
                 [&](const std::byte* entry, int64_t offset, int64_t size) {
                   std::memcpy(&bytes[offset], entry, size);
                 });
}

void HeadPageStorage::write(std::span<const int32_t> slots, std::span<const std::byte> bytes, int64_t first,
                            int64_t count) {
  for_each_entry(slots, first, count, true, [&](std::byte* entry, int64_t offset, int64_t size) {
    std::memcpy(entry, &bytes[offset], size);
  });
}

}  // namespace hysparse
