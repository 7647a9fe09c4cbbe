#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "cache/context_cache.h"
#include "cache/storage.h"
#include "engine/job.h"
#include "engine/kept_heads.h"
#include "engine/prompt_lookup.h"
#include "engine/recurrence.h"
#include "model/drafter.h"
#include "model/skipping.h"
#include "scheduler/step_budget.h"

namespace hysparse {

// What all running sequences work with.
struct Shared {
  Backend& backend;
  const Plan& plan;
  const Plan& freezing_plan;  // for requests that follow the policy
  Prefill schedule;
  ContextCache& contexts;
  const Skipping* skipping = nullptr;

  int32_t kept_prefix() const { return skipping != nullptr ? kept_prefix_of(skipping->policy) : 0; }
  KeptHeads heads_of(Job& job) const { return {freezing_plan, job.record(), kept_prefix()}; }
};

struct Guessing {
  PromptLookup lookup;
  // Of the model's own drafter.
  DraftWindow window;
  std::optional<Token> drafted;
  Acceptance acceptance{0.75};
};

// A running job: its cache, and the passes that remain before its next token.
class Sequence {
 public:
  // The placement's pages already have room for the job's heads.
  Sequence(const Shared& shared, std::shared_ptr<Job> job, Placement placement);

  Job& job() { return *job_; }
  bool decoding() const { return decoding_; }
  int32_t reused() const { return reused_; }
  std::span<const int32_t> slots() const { return table_.host(); }

  // Finds a slot for every token. False if memory is full.
  bool make_room();
  // The rows that could run now, if any.
  std::optional<Claim> claim();
  // Nothing if memory is full.
  std::optional<Segment> segment(int32_t rows);
  // Adds rows for the job's guesses to its segment of one, as far as memory allows, and returns how many.
  int add_guesses(Segment& segment, int most);
  // Once all segments of the step are made: has it leave snapshots of recurrent state.
  void add_snapshots(Segment& segment, int32_t tail);
  void advance(int32_t rows, std::vector<ScoredToken> results);
  Guessing& guessing() { return guessing_; }

  // The longest prefix whose entries are all there.
  std::span<const Token> computed() const;
  // What later requests can take of that.
  std::span<const Token> shareable() const;
  // The part of that which owes nothing to splicing.
  std::span<const Token> exact() const;
  SnapshotChain states() const { return recurrence_ ? recurrence_->chain() : nullptr; }
  int64_t cache_bytes(DType type) const;
  // Offers what is shareable to later requests, if anything is.
  std::optional<ContextId> publish();

 private:
  void begin_pass();
  bool reserve_slots(int32_t end);
  bool reserve_window(Segment& segment, int32_t end);
  void move_on(int32_t rows, std::vector<ScoredToken> results);
  Phase phase();

  const Shared& shared_;
  std::shared_ptr<Job> job_;
  const Plan& plan_;
  int window_;
  int slack_;
  KeptHeads heads_;
  Placement cache_;
  int32_t reused_;  // entries that were there at the start
  SlotTable table_;
  Ring ring_;
  std::optional<Recurrence> recurrence_;
  std::deque<Demand> passes_;
  Guessing guessing_;
  std::vector<Token> guessed_rows_;  // of the step
  int32_t first_new_ = 0;            // of the entries that its last pass computed
  int32_t position_ = 0;             // of the next row
  bool decoding_ = false;            // all windows are complete at `position_`
};

}  // namespace hysparse
