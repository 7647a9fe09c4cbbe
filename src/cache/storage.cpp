#include "cache/storage.h"

#include <algorithm>
#include <utility>

namespace hysparse {
namespace {

// Room to decode after a prompt without moving anything.
int64_t with_headroom(int64_t slots) { return slots + slots / 4 + 1024; }

// Cuts planes from a few large allocations. Allocating and freeing each by itself stalls a GPU for many ms.
class Slabs {
 public:
  Slabs(Backend& backend, int64_t total_bytes, int64_t slab_bytes)
      : backend_(backend), remaining_(total_bytes), slab_bytes_(slab_bytes) {}

  static int64_t padded(int64_t bytes) { return round_up<int64_t>(bytes, 256); }

  Buffer take(int64_t plane_bytes) {
    const int64_t bytes = padded(plane_bytes);
    if (used_ + bytes > size_) {
      size_ = std::max(bytes, std::min(remaining_, slab_bytes_ / bytes * bytes));
      slab_ = backend_.allocate(size_);
      used_ = 0;
    }
    remaining_ -= bytes;
    return {slab_, slab_.get() + std::exchange(used_, used_ + bytes)};
  }

 private:
  Backend& backend_;
  int64_t remaining_;
  int64_t slab_bytes_;
  Buffer slab_;
  int64_t size_ = 0;
  int64_t used_ = 0;
};

}  // namespace

CacheStorage::CacheStorage(Backend& backend, const Plan& plan, DType type, int64_t growing_limit,
                           int64_t window_limit)
    : backend_(backend) {
  for (const CachePlan& cache : plan.caches) {
    caches_.push_back({cache.grows(),
                       cache.grows() ? growing_limit : window_limit,
                       {nullptr, bytes_of(type, int64_t{cache.heads} * cache.key.dim)},
                       {nullptr, bytes_of(type, int64_t{cache.heads} * cache.value.dim)},
                       {nullptr, nullptr, type, cache.heads, cache.key.dim, cache.value.dim, 0}});
  }
}

void CacheStorage::reserve(int64_t growing_slots, int64_t window_slots) {
  // Caches of one kind move together, so they can share slabs.
  for (const bool grows : {true, false}) {
    const int64_t needed = grows ? growing_slots : window_slots;
    std::vector<Cache*> moving;
    for (Cache& cache : caches_) {
      if (cache.grows == grows && needed > cache.view.slots) moving.push_back(&cache);
    }
    if (moving.empty()) continue;
    const Cache& first = *moving.front();
    const int64_t slots = std::min(first.limit, with_headroom(needed));
    int64_t total = 0;
    for (const Cache* cache : moving)
      total +=
          Slabs::padded(slots * cache->keys.slot_bytes) + Slabs::padded(slots * cache->values.slot_bytes);
    // At most two slabs are held twice, and the engine leaves room for one plane of the largest size.
    Slabs slabs(backend_, total, std::min(total / 4, first.limit * first.keys.slot_bytes / 2));
    ++version_;
    for (Cache* cache : moving) {
      const auto enlarge = [&](Plane& plane) {
        Buffer larger = slabs.take(slots * plane.slot_bytes);
        if (plane.buffer)
          backend_.copy(larger.get(), plane.buffer.get(), cache->view.slots * plane.slot_bytes);
        backend_.synchronize();
        plane.buffer = std::move(larger);
        return plane.buffer.get();
      };
      cache->view.keys = enlarge(cache->keys);
      cache->view.values = enlarge(cache->values);
      cache->view.slots = slots;
    }
  }
}

// Calls move(entries in storage, offset in the saved form, bytes) for each run of consecutive slots in each
// plane.
template <typename Move>
void CacheStorage::for_each_run(std::span<const int32_t> slots, int64_t first, int64_t count,
                                Move move) const {
  int64_t plane_offset = 0;
  for (const Cache& cache : caches_) {
    if (!cache.grows) continue;
    for (const Plane* plane : {&cache.keys, &cache.values}) {
      for (int64_t begin = 0, end = 0; begin < std::ssize(slots); begin = end) {
        while (end < std::ssize(slots) && slots[end] == slots[begin] + end - begin) ++end;
        move(plane->buffer.get() + slots[begin] * plane->slot_bytes,
             plane_offset + (first + begin) * plane->slot_bytes, (end - begin) * plane->slot_bytes);
      }
      plane_offset += count * plane->slot_bytes;
    }
  }
}

std::vector<std::byte> CacheStorage::read(std::span<const int32_t> slots) const {
  std::vector<std::byte> bytes;
  for_each_run(slots, 0, std::ssize(slots), [&](const std::byte* entries, int64_t offset, int64_t size) {
    bytes.resize(offset + size);
    backend_.download(&bytes[offset], entries, size);
  });
  return bytes;
}

void CacheStorage::write(std::span<const int32_t> slots, std::span<const std::byte> bytes, int64_t first,
                         int64_t count) {
  for_each_run(slots, first, count, [&](std::byte* entries, int64_t offset, int64_t size) {
    backend_.upload(entries, &bytes[offset], size);
  });
}

void SlotTable::append(Backend& backend, std::span<const int32_t> slots) {
  size_t uploaded = host_.size();
  host_.insert(host_.end(), slots.begin(), slots.end());
  if (host_.size() > capacity_) {
    const int64_t capacity = with_headroom(std::ssize(host_));
    device_ = backend.allocate(capacity * static_cast<int64_t>(sizeof(int32_t)));
    capacity_ = capacity;
    uploaded = 0;
  }
  const auto added = std::span(host_).subspan(uploaded);
  backend.upload(device_.get() + uploaded * sizeof(int32_t), added.data(),
                 static_cast<int64_t>(added.size_bytes()));
}

}  // namespace hysparse
