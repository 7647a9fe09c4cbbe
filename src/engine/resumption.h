#pragma once

#include <vector>

#include "cache/context_cache.h"
#include "cache/disk_cache.h"
#include "engine/job.h"

namespace hysparse {

// Finds the recurrent states that a prompt can go on from. Entries after the last of them are no use, since
// their rows must run in any case.
class Resumption {
 public:
  // `disk` may be null.
  Resumption(ContextCache& contexts, StateStorage& storage, DiskCache* disk, const Job& job);

  // The tokens whose exact entries are of use.
  int32_t exact() const { return exact_; }
  // Cuts the hits of one context back to its states, which then stand for those of the new positions.
  void splice(std::vector<Hit>& hits, bool saved);
  // The request is under way, so the others on its context's chain are no longer the next turn's.
  SnapshotChain commit();

 private:
  std::vector<Snapshot> states_within(const Hit& hit, bool saved);

  ContextCache& contexts_;
  StateStorage& storage_;
  DiskCache* disk_;
  int32_t last_;  // the latest position from which it could go on
  SnapshotChain source_;
  SnapshotChain chain_;
  int32_t exact_ = 0;
};

}  // namespace hysparse
