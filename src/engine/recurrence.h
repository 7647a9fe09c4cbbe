#pragma once

#include <vector>

#include "cache/snapshots.h"
#include "engine/job.h"

namespace hysparse {

// A running sequence's recurrent state, and the snapshots that it leaves. Each step writes to new slots, so
// one that fails, or runs a wrong guess, is simply not taken up.
class Recurrence {
 public:
  // The first `known` entries are there, and states after position `exact` are approximate.
  Recurrence(StatePool& pool, const SnapshotChain& offered, int32_t known, int32_t exact);

  // Where a pass can start, besides at 0.
  std::vector<int32_t> positions() const;
  void resume(int32_t position);

  // Gives the segment the state before it and a stop at its end. Later calls are for guessed rows. False if
  // memory is full.
  bool add_stop(Segment& segment);
  // Adds stops where later requests may go on from, as far as memory allows. Call it after every `add_stop`
  // of the step. A splice will compute the last `tail` tokens again.
  void add_snapshots(Segment& segment, const Job& job, int32_t tail);
  // The step has run, and counts up to here.
  void advance(int32_t position);
  void drop_guesses() { pending_.clear(); }

  // All its snapshots, with one of the present state.
  SnapshotChain keep(bool branch);
  const SnapshotChain& chain() const { return chain_; }

 private:
  struct Pending {
    Snapshot snapshot;
    bool kept = false;
  };

  void add(Snapshot snapshot);
  void list_stops(Segment& segment);

  StatePool& pool_;
  int32_t exact_;
  std::vector<SnapshotChain> offered_;  // for later passes, the latest first
  SnapshotChain chain_;
  int32_t position_ = 0;
  StateSlot state_;  // null before the first token
  std::vector<Pending> pending_;
};

}  // namespace hysparse
