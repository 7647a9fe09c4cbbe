#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cache/context_cache.h"
#include "engine/job.h"

namespace hysparse {

// The spliced contexts that are to be read again. Each job reads one more slice of one, exactly. The cache
// swaps in whatever such a job computes, so a repair needs little memory and can stop after any step.
class Repairs {
 public:
  // `contexts` must outlive it. They hold at most `context_pages` of one context.
  Repairs(ContextCache& contexts, int32_t slice_tokens, int32_t context_pages)
      : contexts_(contexts), slice_tokens_(slice_tokens), context_pages_(context_pages) {}

  int64_t count() const;

  // The context that this job has left.
  void add(ContextId context, Job& job);
  // An edit has replaced this one, so it will hardly be asked for again.
  void drop(ContextId context);

  // The next slice of the newest context; null if all are done.
  std::shared_ptr<Job> next();
  // That job did not get its turn in full.
  void note_interruption();

 private:
  struct Entry {
    ContextId context = 0;
    std::string salt;
    std::vector<Token> message_ends;
    std::optional<SkipRecord> record;
    std::optional<int32_t> tried_from;  // a slice that leaves this unchanged has failed
  };

  ContextCache& contexts_;
  int32_t slice_tokens_;
  int32_t context_pages_;
  std::vector<Entry> entries_;  // newest last
};

}  // namespace hysparse
