#include "engine/sequence.h"

#include <algorithm>
#include <utility>

#include "engine/memory.h"
#include "plan/cost.h"
#include "scheduler/passes.h"

namespace hysparse {

Sequence::Sequence(const Shared& shared, std::shared_ptr<Job> job, Placement placement)
    : shared_(shared),
      job_(std::move(job)),
      plan_(job_->record() != nullptr ? shared.freezing_plan : shared.plan),
      window_(longest_window(plan_)),
      slack_(window_slack(plan_)),
      heads_(shared.heads_of(*job_)),
      cache_(std::move(placement)),
      reused_(cache_.reused()) {
  // With only windows, no position lacks an entry, though the early ones never run.
  if (std::ranges::none_of(plan_.caches, &CachePlan::grows)) cache_.known.assign(cache_.known.size(), true);
  std::vector<int32_t> snapshots;
  for (const Ring& snapshot : cache_.snapshots) snapshots.push_back(snapshot.end());
  if (!plan_.recurrent.empty()) {
    recurrence_.emplace(shared.contexts.states(), std::exchange(cache_.states, nullptr),
                        static_cast<int32_t>(computed().size()), cache_.exact);
    snapshots = recurrence_->positions();
  }
  passes_ = plan_passes(plan_, shared.schedule, cache_.known, job_->outputs_from(), snapshots,
                        cache_.spliced > 0, job_->tiles());
  begin_pass();
  // They all lie in the cached prefix, so no later pass starts at one.
  cache_.snapshots.clear();
}

void Sequence::begin_pass() {
  position_ = passes_.front().start();
  first_new_ = passes_.front().goal.entries_from;
  ring_ = {position_};
  if (recurrence_) recurrence_->resume(position_);
  for (const Ring& snapshot : cache_.snapshots) {
    if (snapshot.end() == position_) ring_ = snapshot;
  }
}

bool Sequence::make_room() {
  if (table_.host().empty()) table_.append(shared_.backend, cache_.extents.slots());
  if (heads_.provisional() && !job_->record()->awaits_warmup) {
    KeptHeads chosen = shared_.heads_of(*job_);
    if (!chosen.allocate_heads(shared_.contexts, cache_.extents, 0)) return false;
    heads_ = std::move(chosen);
  }
  return reserve_slots(job_->length());
}

bool Sequence::reserve_slots(int32_t end) {
  if (cache_.extents.size() >= end) return true;
  const std::optional<Extents> page = shared_.contexts.take_growing(1);
  if (!page || !heads_.allocate_heads(shared_.contexts, *page, cache_.extents.size())) return false;
  table_.append(shared_.backend, page->slots());
  cache_.extents.append(*page);
  return true;
}

Phase Sequence::phase() {
  return job_->record() != nullptr ? phase_at(shared_.skipping->policy, job_->context(), position_)
                                   : Phase::exact;
}

std::optional<Claim> Sequence::claim() {
  const Demand& pass = passes_.front();
  int32_t end = pass.goal.end - (passes_.size() == 1 && !job_->can_draw() ? 1 : 0);
  if (phase() != Phase::exact) {
    end = std::min({end, phase_end(shared_.skipping->policy, job_->context(), position_),
                    position_ + shared_.skipping->most_rows(phase())});
  }
  if (end == position_) return std::nullopt;
  return Claim{&pass, position_, end, decoding_};
}

std::optional<Segment> Sequence::segment(int32_t rows) {
  Segment segment{.demand = &passes_.front(),
                  .first_position = position_,
                  .tokens = std::span(job_->tokens()).subspan(position_, rows),
                  .sequence = job_->tokens(),
                  .growing_slots = table_.device(),
                  .phase = phase(),
                  .record = job_->record()};
  if (segment.record != nullptr) segment.tokens_wanted = shared_.skipping->tokens_wanted(segment);
  segment.store_slots.reserve(rows);
  for (int32_t position = position_; position < segment.end(); ++position) {
    segment.store_slots.push_back(cache_.known[position] ? kNoSlot : table_.host()[position]);
  }
  if (!reserve_window(segment, segment.end())) return std::nullopt;
  if (recurrence_ && !recurrence_->add_stop(segment)) return std::nullopt;
  job_->add_draws(segment);
  return segment;
}

bool Sequence::reserve_window(Segment& segment, int32_t end) {
  if (window_ == 0) return true;
  const auto pages = shared_.contexts.take_window(ceil_div(std::max(0, end - ring_.end()), kPageSlots));
  if (!pages || !heads_.allocate_window_heads(shared_.contexts, *pages)) return false;
  ring_.extents.append(*pages);
  segment.window_start = ring_.start;
  segment.window_slots = ring_.between(ring_.start, end).extents.slots();
  return true;
}

// The guesses' entries go to slots that only this sequence holds. Wrong ones never count as known, and the
// next step overwrites them.
int Sequence::add_guesses(Segment& segment, int most) {
  const std::span<const Token> guesses = job_->guesses();
  int count = std::min(most, static_cast<int>(guesses.size()));
  if (count == 0) return 0;
  if (segment.record != nullptr && (segment.phase != Phase::generated || !shared_.skipping->allows_guesses()))
    return 0;
  const int32_t end = segment.end() + count;
  const bool fits = reserve_slots(end);
  segment.growing_slots = table_.device();
  if (!fits || !reserve_window(segment, end)) return 0;
  guessed_rows_ = {segment.tokens.front()};
  for (const Token guess : guesses.first(count)) {
    if (recurrence_ && !recurrence_->add_stop(segment)) break;
    segment.store_slots.push_back(table_.host()[segment.end()]);
    guessed_rows_.push_back(guess);
    segment.tokens = guessed_rows_;
  }
  count = segment.end() - position_ - 1;
  if (segment.record != nullptr) segment.tokens_wanted = shared_.skipping->tokens_wanted(segment);
  job_->add_draws_after_guesses(segment, count);
  return count;
}

void Sequence::add_snapshots(Segment& segment, int32_t tail) {
  if (recurrence_) recurrence_->add_snapshots(segment, *job_, tail);
}

void Sequence::advance(int32_t rows, std::vector<ScoredToken> results) {
  if (position_ + rows <= job_->length()) return move_on(rows, std::move(results));
  int right = 0;
  while (right + 1 < rows && results[right].id == guessed_rows_[right + 1]) ++right;
  job_->note_guesses(rows - 1, right);
  for (int row = 0; row <= right && (row == 0 || !job_->ending()); ++row)
    move_on(1, {std::move(results[row])});
  if (recurrence_) recurrence_->drop_guesses();
}

void Sequence::move_on(int32_t rows, std::vector<ScoredToken> results) {
  std::fill_n(cache_.known.begin() + position_, rows, true);
  position_ += rows;
  if (recurrence_) recurrence_->advance(position_);
  if (window_ > 0)
    ring_ = ring_.between(std::max(ring_.start, position_ - window_ - slack_ + 1), ring_.end());
  job_->accept(position_, std::move(results));
  if (position_ < passes_.front().goal.end) return;
  passes_.pop_front();
  if (!passes_.empty()) return begin_pass();
  decoding_ = true;
  cache_.known.resize(job_->length());
  passes_.push_back(demand_of(plan_, shared_.schedule, {position_, position_, position_, position_ + 1}));
}

std::span<const Token> Sequence::computed() const {
  return std::span(job_->tokens())
      .first(std::find(cache_.known.begin(), cache_.known.end(), false) - cache_.known.begin());
}

std::span<const Token> Sequence::shareable() const {
  const std::span<const Token> tokens = computed();
  return tokens.first(std::min<size_t>(tokens.size(), job_->shareable()));
}

std::span<const Token> Sequence::exact() const {
  const std::span<const Token> tokens = shareable();
  return tokens.first(std::min<size_t>(tokens.size(), cache_.exact));
}

int64_t Sequence::cache_bytes(DType type) const {
  const auto length = static_cast<int32_t>(computed().size());
  return hysparse::cache_bytes(plan_, type, length) - bytes_of(type, heads_.dropped_elements(length));
}

std::optional<ContextId> Sequence::publish() {
  const std::span<const Token> tokens = shareable();
  if (tokens.empty()) return std::nullopt;
  std::optional<Ring> snapshot;
  const auto end = static_cast<int32_t>(tokens.size());
  const int32_t earliest_end = std::min(position_, std::max(first_new_, position_ - slack_));
  if (decoding_ && window_ > 0 && end >= earliest_end && end <= position_) {
    snapshot = ring_.between(ring_.start, end);
    snapshot->spare = end - earliest_end;
    // Many short turns scatter a window over many pages. Rebuilding it once gathers it again.
    if (snapshot->extents.pieces() > snapshot_pages(plan_)) snapshot.reset();
  }
  return shared_.contexts.keep(job_->salt(), tokens, cache_.extents, cache_.exact, std::move(snapshot),
                               recurrence_ ? recurrence_->keep(!decoding_ || job_->ending()) : nullptr);
}

}  // namespace hysparse
