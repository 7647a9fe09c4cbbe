#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "cache/context_cache.h"
#include "cache/storage.h"
#include "engine/job.h"
#include "model/skipping.h"
#include "scheduler/step_budget.h"

namespace hysparse {

// What all running sequences work with.
struct Shared {
  Backend& backend;
  const Plan& plan;
  Prefill schedule;
  ContextCache& contexts;
  const Skipping* skipping = nullptr;
};

// A running job: its cache, and the passes that remain before its next token.
class Sequence {
 public:
  Sequence(const Shared& shared, std::unique_ptr<Job> job, Placement placement);

  Job& job() { return *job_; }
  std::unique_ptr<Job> release() { return std::move(job_); }
  bool decoding() const { return decoding_; }
  int32_t reused() const { return reused_; }
  std::span<const int32_t> slots() const { return table_.host(); }

  // Finds a slot for every token. False if memory is full.
  bool make_room();
  // The rows that could run now, if any.
  std::optional<Claim> claim();
  Segment segment(int32_t rows);
  void advance(int32_t rows, std::vector<ScoredToken> results);

  // The longest prefix whose entries are all there.
  std::span<const Token> computed() const;
  // What later requests can take of that.
  std::span<const Token> shareable() const;
  // Offers it to them.
  void publish();

 private:
  void begin_pass();
  Phase phase();

  const Shared& shared_;
  int window_;
  std::unique_ptr<Job> job_;
  Placement cache_;
  int32_t reused_;  // entries that were there at the start
  SlotTable table_;
  Ring ring_;
  std::deque<Demand> passes_;
  int32_t position_ = 0;   // of the next row
  bool decoding_ = false;  // all windows are complete at `position_`
};

}  // namespace hysparse
