// The growing caches' entries, where they lie in head pages.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "cache/head_pages.h"

namespace hysparse {

class HeadPageStorage {
 public:
  // `head_pages` must outlive it. The limits are in slots.
  HeadPageStorage(Backend& backend, const Plan& plan, DType type, HeadPages& head_pages,
                  int64_t growing_limit, int64_t window_limit);

  // `first_head` counts the heads of the growing caches before it.
  CacheView view(const CachePlan& cache, int first_head) const;

  // Takes memory for the head pages in use, or for all, and brings the back end's tables up to date.
  void reserve(bool all = false);

  // As CacheStorage's. A head that a page lacks is passed over.
  void read(std::span<const int32_t> slots, std::span<std::byte> bytes) const;
  void write(std::span<const int32_t> slots, std::span<const std::byte> bytes, int64_t first, int64_t count);

 private:
  struct Plane {
    std::unique_ptr<Region> region;
    int64_t entry_bytes = 0;
  };

  template <typename Move>
  void for_each_entry(std::span<const int32_t> slots, int64_t first, int64_t count, bool changes,
                      Move move) const;

  Backend& backend_;
  HeadPages& head_pages_;
  DType type_;
  std::vector<int> heads_;                         // of each growing cache
  std::array<Plane, 2> planes_;                    // keys and values
  std::array<std::unique_ptr<Region>, 2> tables_;  // of each kind of page
  std::array<size_t, 2> table_bytes_{};
  int64_t reserved_ = 0;  // head pages
};

}  // namespace hysparse
