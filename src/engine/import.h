#pragma once

#include <memory>
#include <vector>

#include "cache/context_cache.h"
#include "cache/storage.h"
#include "engine/job.h"

namespace hysparse {

// An admitted job that waits, with its slots, for entries that are computed elsewhere.
struct Import {
  // Tells the job's owner which entries are missing.
  Import(std::unique_ptr<Job> admitted, Placement its_placement);

  // Stores what has arrived. True if the job should wait no longer.
  bool receive(CacheStorage& storage);

  std::unique_ptr<Job> job;
  Placement placement;
  int32_t reused;  // entries that were there at the start

 private:
  std::vector<Positions> unknown(Positions within) const;

  std::vector<int32_t> slots_;
  int32_t missing_ = 0;
};

}  // namespace hysparse
