// Which head page holds each KV head of each page, where frozen heads make pages differ. Integers only:
// head_page_storage.h holds the entries.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "cache/free_list.h"
#include "plan/plan.h"

namespace hysparse {

enum class PageKind { growing, window };

// KV heads, numbered through all growing caches.
using HeadList = std::vector<int32_t>;

// The heads that a page can hold; 0 if none can freeze, so that no head pages are needed.
int heads_in_head_pages(const Plan& plan);

class HeadPages {
 public:
  HeadPages(int heads, int32_t capacity) : heads_(heads), capacity_(capacity) {}

  int heads() const { return heads_; }
  int32_t capacity() const { return capacity_; }
  int32_t used() const { return head_pages_.used(); }
  // No head page in use is beyond this.
  int32_t touched() const { return head_pages_.end(); }

  // Makes the table long enough for so many pages.
  void cover(PageKind kind, int32_t pages);
  int64_t missing(PageKind kind, std::span<const int32_t> pages, const HeadList& heads) const;
  // As many as are missing must be free.
  void fill(PageKind kind, std::span<const int32_t> pages, const HeadList& heads);
  void clear(PageKind kind, int32_t page);

  // [page, head]
  std::span<const int32_t> table(PageKind kind) const {
    return tables_.at(static_cast<size_t>(kind)).head_pages;
  }
  // A part of the table with all that has changed since the last call.
  std::span<const int32_t> take_changes(PageKind kind);

 private:
  struct Table {
    std::vector<int32_t> head_pages;
    size_t changed_from = 0;
    size_t changed_to = 0;

    std::span<int32_t> change(size_t first, size_t count);
  };

  Table& table_of(PageKind kind) { return tables_.at(static_cast<size_t>(kind)); }

  int heads_;
  int32_t capacity_;
  FreeList head_pages_;
  std::array<Table, 2> tables_;
};

}  // namespace hysparse
