// The caches' entries, in a back end's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "plan/plan.h"

namespace hysparse {

// All growing caches share one numbering of slots, and all window caches another. Memory is taken as needed.
class CacheStorage {
 public:
  CacheStorage(Backend& backend, const Plan& plan, DType type, int64_t growing_limit, int64_t window_limit);

  const CacheView& view(int cache) const { return caches_[cache].view; }
  // Changes whenever a view does.
  uint64_t version() const { return version_; }

  void reserve(int64_t growing_slots, int64_t window_slots);

  // The growing caches' entries at these slots, as [cache][keys, values][slot].
  std::vector<std::byte> read(std::span<const int32_t> slots) const;
  // Stores entries [first, first + slots.size()) of what `read` gave for `count` slots.
  void write(std::span<const int32_t> slots, std::span<const std::byte> bytes, int64_t first, int64_t count);

 private:
  struct Plane {
    Buffer buffer;
    int64_t slot_bytes = 0;
  };
  struct Cache {
    bool grows = false;
    int64_t limit = 0;
    Plane keys;
    Plane values;
    CacheView view;
  };

  template <typename Move>
  void for_each_run(std::span<const int32_t> slots, int64_t first, int64_t count, Move move) const;

  Backend& backend_;
  std::vector<Cache> caches_;
  uint64_t version_ = 0;
};

// A sequence's slot for each position, on the host and in the back end's memory.
class SlotTable {
 public:
  void append(Backend& backend, std::span<const int32_t> slots);

  const std::vector<int32_t>& host() const { return host_; }
  const int32_t* device() const { return reinterpret_cast<const int32_t*>(device_.get()); }

 private:
  std::vector<int32_t> host_;
  Buffer device_;
  size_t capacity_ = 0;
};

}  // namespace hysparse
