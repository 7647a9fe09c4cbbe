// The caches' entries, in a back end's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "cache/head_page_storage.h"
#include "cache/state_storage.h"
#include "plan/plan.h"

namespace hysparse {

// All growing caches share one numbering of slots, and all window caches another. Memory is taken as needed,
// and views never change.
class CacheStorage {
 public:
  // `head_pages` is for a plan whose heads can freeze. Both must outlive it.
  CacheStorage(Backend& backend, const Plan& plan, DType type, int64_t growing_limit, int64_t window_limit,
               HeadPages* head_pages = nullptr, int32_t state_slots = 0);

  const CacheView& view(int cache) const { return views_[cache]; }
  StateStorage& states() { return states_; }
  const StateStorage& states() const { return states_; }

  void reserve(int64_t growing_slots, int64_t window_slots);
  void reserve_all();

  // The growing caches' entries at these slots, as [cache][keys, values][slot], behind room for a header.
  std::vector<std::byte> read(std::span<const int32_t> slots, int64_t header_bytes = 0) const;
  // Stores entries [first, first + slots.size()) of what `read` gave for `count` slots.
  void write(std::span<const int32_t> slots, std::span<const std::byte> bytes, int64_t first, int64_t count);
  // Makes the growing caches' entries at `from` those of `shift` positions later, at `to`.
  void move(std::span<const int32_t> from, std::span<const int32_t> to, int32_t shift);

 private:
  struct Plane {
    std::unique_ptr<Region> region;
    int64_t slot_bytes = 0;
  };
  // The keys and values of all caches of one kind.
  struct Planes {
    int64_t limit = 0;
    int64_t reserved = 0;
    std::vector<Plane> planes;

    void* add(Backend& backend, int64_t slot_bytes);
    void reserve(int64_t slots);
  };

  template <typename Move>
  void for_each_run(std::span<const int32_t> slots, int64_t first, int64_t count, Move move) const;

  Backend& backend_;
  const Plan& plan_;
  int64_t entry_bytes_;  // of one slot, in all growing caches
  Planes growing_;
  Planes window_;
  std::optional<HeadPageStorage> in_head_pages_;  // in place of `growing_`
  std::vector<CacheView> views_;
  StateStorage states_;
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
  int64_t capacity_ = 0;
};

}  // namespace hysparse
