#include "cache/state_storage.h"

namespace hysparse {

StateStorage::StateStorage(Backend& backend, const Plan& plan, int32_t slots)
    : backend_(backend), limit_(slots) {
  for (const RecurrentPlan& state : plan.recurrent) offsets_.push_back(offsets_.back() + state.elements);
  if (slots > 0) region_ = backend.reserve(slots * slot_bytes());
}

void StateStorage::reserve(int32_t slots) {
  if (slots <= reserved_) return;
  region_->extend(slots * slot_bytes());
  reserved_ = slots;
}

std::vector<std::byte> StateStorage::read(int32_t slot) const {
  std::vector<std::byte> bytes(slot_bytes());
  backend_.download(bytes.data(), data(slot), slot_bytes());
  return bytes;
}

void StateStorage::write(int32_t slot, std::span<const std::byte> bytes) {
  reserve(slot + 1);
  backend_.upload(data(slot), bytes.data(), slot_bytes());
}

}  // namespace hysparse
