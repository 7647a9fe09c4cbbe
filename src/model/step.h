// One step's rows: what the engine asks for, and how they are laid out for the forward pass.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "model/skip_record.h"
#include "plan/demand.h"
#include "plan/policy.h"

namespace hysparse {

// Of one sequence in a step: its last token, and guesses at the next ones.
constexpr int kMostDecodeRows = 16;

inline int most_decode_rows(const Plan& plan) {
  return plan.recurrent.empty() ? kMostDecodeRows : Scans::kReplayedRows;
}

// What a request adds to a draw.
struct Steering {
  std::vector<LogitEdit> edits;
  Mask mask;
};

// Consecutive rows of one sequence's pass.
struct Segment {
  const Demand* demand = nullptr;
  int32_t first_position = 0;
  std::span<const Token> tokens;
  std::span<const Token> sequence;   // up to those, at least; only n-grams need it
  std::vector<int32_t> store_slots;  // for each row: in the growing caches, or kNoSlot if the entry is there
  const int32_t* growing_slots = nullptr;  // the sequence's table, in the back end's memory
  int32_t window_start = 0;
  std::vector<int32_t> window_slots;  // from `window_start` to the last row; empty without windows
  int32_t state = kNoSlot;            // the recurrent state before the first row, or zeros...
  std::vector<Stop> stops;            // ...and where it goes; empty if the plan has none
  std::vector<Draw> draws;            // for each output row
  std::vector<Steering> steerings;    // for the last of them
  Phase phase = Phase::exact;
  SkipRecord* record = nullptr;      // unless the phase is exact
  std::vector<float> tokens_wanted;  // for each row, if it selects a share of its context

  int32_t end() const { return first_position + static_cast<int32_t>(tokens.size()); }
  Token token_at(int32_t position) const {
    return position < first_position ? sequence[position] : tokens[position - first_position];
  }
};

// What moves with a row when others leave.
struct RowOrigin {
  int32_t segment = 0;
  int32_t span = 0;
  int32_t position = 0;
  int32_t growing_slot = kNoSlot;
  int32_t window_slot = kNoSlot;
  float tokens_wanted = 0;
};

// The rows that go deepest come first, so every stage works on the first rows and nothing is ever gathered.
// Pointers are into the back end's memory.
struct Step {
  std::vector<Stages<int>> rows;  // of each layer
  int output_rows = 0;            // in the order of the segments
  int result_stride = 1;

  const Token* tokens = nullptr;
  const int32_t* lookups = nullptr;  // table rows: [layer, row] of layer inputs, or [row, lookup] of n-grams
  const int32_t* positions = nullptr;
  const int32_t* growing_slots = nullptr;
  const int32_t* window_slots = nullptr;
  const Draw* draws = nullptr;
  const Span* spans = nullptr;
  std::vector<Span> host_spans;
  int32_t context_bound = 0;
  const Scan* scans = nullptr;
  std::vector<Scan> host_scans;
  const int32_t* scanned_rows = nullptr;

  // Only under a policy.
  const float* tokens_wanted = nullptr;
  std::vector<RowOrigin> origins;
  std::vector<Span> original_spans;
  bool has_gaps = false;

  int total_rows() const { return rows.front().input; }
  Spans spans_of(int row_count) const;
  Scans all_scans() const { return {scans, host_scans, scanned_rows}; }
};

// Describes the rows again: row i is the one that stood at order[i], and only the first `survivors` attend.
void rearrange(Backend& backend, Step& step, std::span<const int32_t> order, int survivors);

// Lays steps out and uploads each in one piece. Steps of equal shape get the same addresses.
class StepBuilder {
 public:
  StepBuilder(Backend& backend, const Plan& plan) : backend_(backend), plan_(plan) {}

  // Valid until the next call.
  Step build(std::span<const Segment> segments);

 private:
  template <typename T>
  const T* stage(const std::vector<T>& values);
  void begin(std::span<const Segment> segments, size_t span_count);
  // Returns each segment's first place in the scans' order.
  std::vector<int32_t> add_scans(std::span<const Segment> segments, Step& step);

  Backend& backend_;
  const Plan& plan_;
  std::vector<std::byte> host_;
  Buffer device_;
  size_t capacity_ = 0;
  size_t next_ = 0;
};

}  // namespace hysparse
