#include "cache/storage.h"

#include <cmath>

#include "cache/extents.h"
#include "plan/cost.h"

namespace hysparse {
namespace {

// Room to decode after a prompt without growing again.
int64_t with_headroom(int64_t slots) { return slots + slots / 4 + 1024; }

// As Angles lays them out. The keys already have the rotation's amplitude.
std::vector<float> angles_between(const Rotation& rotation, int32_t shift) {
  std::vector<float> angles;
  for (const double frequency : rotation.frequencies)
    angles.push_back(static_cast<float>(std::cos(shift * frequency)));
  for (const double frequency : rotation.frequencies)
    angles.push_back(static_cast<float>(std::sin(shift * frequency)));
  return angles;
}

}  // namespace

void* CacheStorage::Planes::add(Backend& backend, int64_t slot_bytes) {
  if (slot_bytes == 0) return nullptr;
  planes.push_back({backend.reserve(limit * slot_bytes), slot_bytes});
  return planes.back().region->data();
}

void CacheStorage::Planes::reserve(int64_t slots) {
  if (slots <= reserved) return;
  for (const Plane& plane : planes) plane.region->extend(with_headroom(slots) * plane.slot_bytes);
  reserved = with_headroom(slots);
}

CacheStorage::CacheStorage(Backend& backend, const Plan& plan, DType type, int64_t growing_limit,
                           int64_t window_limit, HeadPages* head_pages, int32_t state_slots)
    : backend_(backend),
      plan_(plan),
      entry_bytes_(growing_entry_bytes(plan, type)),
      growing_{growing_limit},
      window_{window_limit},
      states_(backend, plan, state_slots) {
  if (head_pages != nullptr)
    in_head_pages_.emplace(backend, plan, type, *head_pages, growing_limit, window_limit);
  int earlier_heads = 0;
  for (const CachePlan& cache : plan.caches) {
    if (in_head_pages_ && cache.grows()) {
      views_.push_back(in_head_pages_->view(cache, earlier_heads));
      earlier_heads += cache.heads;
      continue;
    }
    Planes& planes = cache.grows() ? growing_ : window_;
    views_.push_back({planes.add(backend, bytes_of(type, int64_t{cache.heads} * cache.key.dim)),
                      planes.add(backend, bytes_of(type, int64_t{cache.heads} * cache.value.dim)), type,
                      cache.heads, cache.key.dim, cache.value.dim, planes.limit});
  }
}

void CacheStorage::reserve(int64_t growing_slots, int64_t window_slots) {
  growing_.reserve(growing_slots);
  window_.reserve(window_slots);
  if (in_head_pages_) in_head_pages_->reserve();
}

void CacheStorage::reserve_all() {
  reserve(growing_.limit, window_.limit);
  states_.reserve_all();
  if (in_head_pages_) in_head_pages_->reserve(true);
}

// Calls move(entries in storage, offset in the saved form, bytes) for each run of consecutive slots in each
// plane.
template <typename Move>
void CacheStorage::for_each_run(std::span<const int32_t> slots, int64_t first, int64_t count,
                                Move move) const {
  int64_t plane_offset = 0;
  for (const Plane& plane : growing_.planes) {
    for_each_consecutive(slots, [&](int64_t begin, int64_t run) {
      move(plane.region->data() + slots[begin] * plane.slot_bytes,
           plane_offset + (first + begin) * plane.slot_bytes, run * plane.slot_bytes);
    });
    plane_offset += count * plane.slot_bytes;
  }
}

std::vector<std::byte> CacheStorage::read(std::span<const int32_t> slots, int64_t header_bytes) const {
  std::vector<std::byte> block(header_bytes + std::ssize(slots) * entry_bytes_);
  const std::span<std::byte> bytes = std::span(block).subspan(header_bytes);
  if (in_head_pages_) in_head_pages_->read(slots, bytes);
  for_each_run(slots, 0, std::ssize(slots), [&](const std::byte* entries, int64_t offset, int64_t size) {
    backend_.download(&bytes[offset], entries, size);
  });
  return block;
}

void CacheStorage::write(std::span<const int32_t> slots, std::span<const std::byte> bytes, int64_t first,
                         int64_t count) {
  if (in_head_pages_) in_head_pages_->write(slots, bytes, first, count);
  for_each_run(slots, first, count, [&](std::byte* entries, int64_t offset, int64_t size) {
    backend_.upload(entries, &bytes[offset], size);
  });
}

void CacheStorage::move(std::span<const int32_t> from, std::span<const int32_t> to, int32_t shift) {
  std::vector<Buffer> buffers;
  const auto put = [&]<typename T>(std::span<const T> values) {
    const auto bytes = static_cast<int64_t>(values.size_bytes());
    backend_.upload(buffers.emplace_back(backend_.allocate(bytes)).get(), values.data(), bytes);
    return reinterpret_cast<T*>(buffers.back().get());
  };
  MoveEntries op{.count = static_cast<int>(from.size()), .from = put(from), .to = put(to)};
  std::vector<Rows> angles;
  for (const Rotation& rotation : plan_.rotations) {
    const std::vector<float> row = angles_between(rotation, shift);
    angles.push_back({put(std::span(row)), DType::f32, 1, static_cast<int>(row.size())});
  }
  for (size_t index = 0; index < views_.size(); ++index) {
    const CachePlan& cache = plan_.caches[index];
    op.cache = views_[index];
    op.angles = cache.key.rotation != kNoRotation ? angles[cache.key.rotation] : Rows();
    if (cache.grows()) backend_.move_entries(op);
  }
  backend_.synchronize();
}

void SlotTable::append(Backend& backend, std::span<const int32_t> slots) {
  size_t uploaded = host_.size();
  if (const int64_t size = std::ssize(host_) + std::ssize(slots); size > capacity_) {
    device_ = backend.allocate(with_headroom(size) * static_cast<int64_t>(sizeof(int32_t)));
    capacity_ = with_headroom(size);
    uploaded = 0;
  }
  host_.insert(host_.end(), slots.begin(), slots.end());
  const auto added = std::span(host_).subspan(uploaded);
  backend.upload(device_.get() + uploaded * sizeof(int32_t), added.data(),
                 static_cast<int64_t>(added.size_bytes()));
}

}  // namespace hysparse
