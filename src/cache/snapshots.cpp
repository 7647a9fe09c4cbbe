#include "cache/snapshots.h"

#include <cmath>
#include <limits>

namespace hysparse {
namespace {

// Also unlinks those that have lost their state.
SnapshotChain& first_with_state(SnapshotChain& link) {
  while (link && !link->state) link = SnapshotChain(link->earlier);
  return link;
}

}  // namespace

std::vector<SnapshotChain> snapshots_of(SnapshotChain chain) {
  std::vector<SnapshotChain> all;
  for (SnapshotChain* link = &chain; first_with_state(*link); link = &all.back()->earlier)
    all.push_back(*link);
  return all;
}

int64_t worth_of(Snapshot& snapshot) {
  const SnapshotChain& earlier = first_with_state(snapshot.earlier);
  const int intervals = (snapshot.position % Snapshot::kInterval == 0 ? 1 : 0) + (snapshot.branch ? 4 : 0);
  return snapshot.position - (earlier ? earlier->position : 0) + intervals * Snapshot::kInterval;
}

StateSlot StatePool::take() { return take_below(std::numeric_limits<double>::infinity()); }
StateSlot StatePool::take_for(int64_t worth) { return take_below(static_cast<double>(worth)); }

StateSlot StatePool::take_below(double worth) {
  while (slots_.used() == capacity_) {
    SnapshotChain least;
    double lowest = worth;
    for (const std::weak_ptr<Snapshot>& each : snapshots_) {
      const SnapshotChain snapshot = each.lock();
      if (!snapshot || !snapshot->state) continue;
      const double aged = static_cast<double>(worth_of(*snapshot)) / std::sqrt(1 + clock_ - snapshot->used);
      if (aged >= lowest) continue;
      least = snapshot;
      lowest = aged;
    }
    if (!least) return nullptr;
    least->state.reset();
  }
  auto slot = std::make_unique<int32_t>();
  *slot = slots_.take();
  return {slot.release(), [this](const int32_t* held) {
            slots_.give_back(*held);
            delete held;
          }};
}

SnapshotChain StatePool::add(Snapshot snapshot) {
  std::erase_if(snapshots_, [](const std::weak_ptr<Snapshot>& each) {
    const SnapshotChain held = each.lock();
    return !held || !held->state;
  });
  snapshot.used = clock_;
  SnapshotChain added = std::make_shared<Snapshot>(std::move(snapshot));
  snapshots_.push_back(added);
  return added;
}

void StatePool::touch(const SnapshotChain& chain) {
  ++clock_;
  for (const SnapshotChain& snapshot : snapshots_of(chain)) snapshot->used = clock_;
}

}  // namespace hysparse
