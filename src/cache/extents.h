// Who holds which cache slots. Integers only: storage.h holds the entries.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/views.h"
#include "cache/free_list.h"

namespace hysparse {

// Calls visit(first, count) for each run of consecutive numbers, leaving out negative ones.
template <typename Visit>
void for_each_consecutive(std::span<const int32_t> numbers, Visit visit) {
  for (int64_t begin = 0, end = 1; begin < std::ssize(numbers); begin = end++) {
    if (numbers[begin] < 0) continue;
    while (end < std::ssize(numbers) && numbers[end] == numbers[begin] + end - begin) ++end;
    visit(begin, end - begin);
  }
}

// Consecutive slots of one page. The page returns to its pool when no extent refers to it.
struct Extent {
  std::shared_ptr<const int32_t> page;
  int32_t offset = 0;
  int32_t length = 0;
};

// The slots of consecutive positions. Copies share the entries, which never change once written.
class Extents {
 public:
  int32_t size() const { return size_; }
  int32_t pieces() const { return static_cast<int32_t>(extents_.size()); }

  std::span<const Extent> list() const { return extents_; }

  void append(Extent extent);
  void append(const Extents& more);
  Extents slice(int32_t first, int32_t count) const;
  std::vector<int32_t> slots() const;
  std::vector<int32_t> pages() const;

 private:
  std::vector<Extent> extents_;
  int32_t size_ = 0;
};

// It must outlive the extents that it gives out.
class PagePool {
 public:
  explicit PagePool(int32_t capacity, std::function<void(int32_t)> on_return = {})
      : capacity_(capacity), on_return_(std::move(on_return)) {}
  PagePool(const PagePool&) = delete;

  int32_t free_pages() const { return capacity_ - used_pages(); }
  int32_t used_pages() const { return pages_.used(); }
  int32_t touched_pages() const { return pages_.end(); }
  // No slot in use is beyond this.
  int64_t touched_slots() const { return int64_t{pages_.end()} * kPageSlots; }

  // Whole pages, which must be free.
  Extents take(int32_t pages);

 private:
  int32_t capacity_;
  std::function<void(int32_t)> on_return_;
  FreeList pages_;
};

}  // namespace hysparse
