#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cache/alignment.h"
#include "cache/disk_cache.h"
#include "engine/import.h"
#include "engine/sequence.h"

namespace hysparse {

// Finds slots for a job's prompt, and fills those that earlier contexts can: in memory or on disk, exactly or
// by splicing.
class Placer {
 public:
  // All but the options must outlive it; `disk` may be null. With `exact_after_edits` it never splices.
  Placer(const Shared& shared, CacheStorage& storage, DiskCache* disk, const EngineOptions& options,
         bool exact_after_edits);

  // What requests get.
  Reuse reuse() const { return reuse_; }
  // The last tokens of a prompt, which a splice computes again; 0 if there are no splices.
  int32_t tail() const { return reuse_ == Reuse::splice ? margins_.tail : 0; }
  int64_t missed_splice() const { return missed_splice_; }

  // Nothing if memory is full. A job that is `alone` always fits.
  std::optional<Import> place(const std::shared_ptr<Job>& job, bool alone);
  // Takes memory for every page in use.
  void reserve_storage();

 private:
  struct Splice {
    std::vector<Hit> hits;  // of one context
    bool saved = false;     // which is on disk
    int32_t exact = 0;      // the entries before them that need no splicing
  };

  Splice find_splice(Job& job, std::span<const Token> tokens);

  const Shared& shared_;
  CacheStorage& storage_;
  DiskCache* disk_;
  bool could_splice_;
  Reuse reuse_;
  SpliceMargins margins_;
  int64_t missed_splice_ = 0;
};

}  // namespace hysparse
