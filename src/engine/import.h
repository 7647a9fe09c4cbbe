#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "cache/context_cache.h"
#include "cache/disk_cache.h"
#include "cache/storage.h"
#include "engine/job.h"

namespace hysparse {

// An admitted job that waits, with its slots, for entries from elsewhere: from disk, and then from other
// processes.
class Import {
 public:
  // `disk` is needed only for `reads`.
  Import(std::shared_ptr<Job> job, Placement placement, DiskCache* disk, std::deque<BlockRead> reads);

  Placement& placement() { return placement_; }
  int32_t reused() const { return reused_; }
  // Whether it has work of its own to do.
  bool reading() const { return !reads_.empty(); }

  // Stores what has arrived, or some more of what is on disk. True if the job should wait no longer.
  bool receive(CacheStorage& storage);

 private:
  void read_some(CacheStorage& storage);
  void finish_reading();
  bool receive_pages(CacheStorage& storage);
  std::vector<Positions> unknown(Positions within) const;

  std::shared_ptr<Job> job_;
  Placement placement_;
  DiskCache* disk_;
  std::deque<BlockRead> reads_;
  std::vector<int32_t> slots_;
  int32_t reused_;  // entries that were there before it asked for pages
  bool awaits_pages_ = false;
  int32_t missing_ = 0;
};

}  // namespace hysparse
