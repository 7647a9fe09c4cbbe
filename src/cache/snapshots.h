// Who holds which slots of recurrent state. Integers only: state_storage.h holds the numbers.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/free_list.h"

namespace hysparse {

// It returns to its pool when nothing refers to it. What it holds never changes once written.
using StateSlot = std::shared_ptr<const int32_t>;

// The recurrent state after the first `position` tokens. Contexts share the earlier part of their chains.
struct Snapshot {
  static constexpr int32_t kInterval = 4096;

  int32_t position = 0;
  StateSlot state;  // null once the pool has taken it back
  std::shared_ptr<Snapshot> earlier;
  bool exact = true;    // and so are all earlier ones
  bool branch = false;  // the next turn is likely to go on from here
  int64_t used = 0;
};

using SnapshotChain = std::shared_ptr<Snapshot>;  // by its latest

// Those that still have their state, the latest first.
std::vector<SnapshotChain> snapshots_of(SnapshotChain chain);

// The tokens that it saves from being computed again, and more for those that agents need most.
int64_t worth_of(Snapshot& snapshot);

// It must outlive the slots that it gives out.
class StatePool {
 public:
  explicit StatePool(int32_t capacity) : capacity_(capacity) {}
  StatePool(const StatePool&) = delete;

  // No slot in use is beyond this.
  int32_t touched() const { return slots_.end(); }

  // These thin the snapshots out as needed, the second only those worth less. Null if that is not enough.
  StateSlot take();
  StateSlot take_for(int64_t worth);

  // From now on the pool may take its state back.
  SnapshotChain add(Snapshot snapshot);
  // Makes them the most recently used; the others age.
  void touch(const SnapshotChain& chain);

 private:
  StateSlot take_below(double worth);

  int32_t capacity_;
  FreeList slots_;
  std::vector<std::weak_ptr<Snapshot>> snapshots_;
  int64_t clock_ = 0;
};

}  // namespace hysparse
