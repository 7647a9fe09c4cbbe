#include "engine/batch.h"

#include <chrono>

#include "base/fail.h"

namespace hysparse {
namespace {

// A job waits for another's prefill if it can then skip this many tokens.
constexpr int32_t kWorthWaitingFor = 256;

// Runs `work`, and returns what it threw.
template <typename Work>
std::optional<Error> failure_of(Work work) {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error(ErrorKind::out_of_memory, "out of memory on the host");
  } catch (const std::exception& error) {
    return Error(ErrorKind::device, error.what());
  }
}

}  // namespace

Batch::Batch(Backend& backend, const Plan& plan, ModelWeights weights, const EngineOptions& options,
             uint64_t identity, const Policy& policy)
    : freezing_plan_(freezing_plan(plan, policy)),
      reuse_(options.reuse),
      reach_(options.reuse == Reuse::full && !policy.depends_on_positions() ? entry_reach(plan)
                                                                            : std::nullopt),
      cache_type_(cache_type_for(options, backend.traits().cache_type)),
      chunk_rows_(chunk_rows_for(backend.traits(), options, policy)),
      model_(backend, plan, std::move(weights), chunk_rows_, options.token_count),
      limits_(divide_memory(backend, freezing_plan_, options, chunk_rows_, opening_tokens(policy))),
      contexts_(limits_.growing_pages, limits_.window_pages, reach_, limits_.cells),
      storage_(backend, freezing_plan_, cache_type_, int64_t{limits_.growing_pages} * kPageSlots,
               int64_t{limits_.window_pages} * kPageSlots, contexts_.cells()),
      budget_(plan, options.prefill, chunk_rows_),
      shared_{backend, plan, freezing_plan_, options.prefill, contexts_} {
  if (!options.cache_dir.empty() && reuse_ != Reuse::off && bytes_per_token() > 0) {
    disk_.emplace(options.cache_dir, options.cache_dir_bytes, identity, bytes_per_token(), reach_);
  }
  if (plan.drafter)
    speculator_.emplace(backend, plan, model_, limits_.sequences, chunk_rows_, options.token_count);
  follow(policy, options.trace);
}

void Batch::follow(const Policy& policy, const std::string& trace_path) {
  supervisor_.reset();
  model_.follow(policy, trace_path);
  shared_.skipping = model_.skipping();
  if (shared_.skipping != nullptr) supervisor_.emplace(shared_.plan, shared_.skipping->policy);
}

void Batch::add(std::unique_ptr<Job> job) {
  if (supervisor_) supervisor_->receive(*job);
  waiting_.push_back(std::move(job));
}

EngineStats Batch::stats() const {
  SkippingStats skipping;
  if (supervisor_) {
    skipping = supervisor_->stats();
    skipping.depths = shared_.skipping->depths();
  }
  return {std::ssize(importing_) + std::ssize(running_) + std::ssize(saving_), std::ssize(waiting_),
          int64_t{contexts_.used_pages()} * kPageSlots, preemptions_, std::move(skipping)};
}

bool Batch::step() {
  bool busy = false;
  const auto error = failure_of([&] {
    busy = retire();
    admit();
    busy = receive_pages() || busy;
    make_room();
    busy = run() || busy;
  });
  if (!error) return busy;
  // The back end failed, so nothing that it was working on can be trusted.
  running_.splice(running_.end(), saving_);
  for (Sequence& sequence : running_) sequence.job().report(*error);
  running_.clear();
  for (Import& import : importing_) import.job->report(*error);
  importing_.clear();
  if (disk_) disk_->abandon_save();
  memory_full_ = false;
  return true;
}

void Batch::cancel_all() {
  for (const auto& job : waiting_) job->report_end(0);
  for (Import& import : importing_) import.job->report_end(0);
  running_.splice(running_.end(), saving_);
  for (Sequence& sequence : running_) sequence.job().report_end(0);
  waiting_.clear();
  importing_.clear();
  running_.clear();
}

// True if there is more to save.
bool Batch::retire() {
  const size_t dropped = waiting_.remove_if([](const auto& job) {
    if (!job->ending()) return false;
    job->report_end(0);
    return true;
  });
  if (dropped > 0) memory_full_ = false;
  for (auto next = running_.begin(); next != running_.end();) {
    const auto sequence = next++;
    if (!sequence->job().ending()) continue;
    if (reuse_ != Reuse::off) sequence->publish();
    saving_.splice(saving_.end(), running_, sequence);
  }
  // One block a step, so that a long context on its way to disk does not stall the others.
  while (!saving_.empty()) {
    Sequence& sequence = saving_.front();
    const auto tokens = sequence.shareable();
    if (disk_ && !disk_->save_some(sequence.job().salt(), tokens, sequence.slots(), storage_)) return true;
    sequence.job().report_end(sequence.cache_bytes(cache_type_));
    saving_.pop_front();
    memory_full_ = false;
  }
  return false;
}

void Batch::admit() {
  for (auto job = waiting_.begin();
       job != waiting_.end() && !memory_full_ && stats().running < limits_.sequences;) {
    if (supervisor_) supervisor_->prepare(**job);
    if (shares_prefill(**job)) {
      ++job;
      continue;
    }
    std::optional<Placement> placement;
    if (const auto error = failure_of([&] { placement = place(**job); })) {
      (*job)->report(*error);
    } else if (placement && (*job)->awaits_pages()) {
      importing_.emplace_back(std::move(*job), std::move(*placement));
    } else if (placement) {
      running_.emplace_back(shared_, std::move(*job), std::move(*placement));
    } else {
      memory_full_ = true;
      return;
    }
    job = waiting_.erase(job);
  }
}

// True if a job has stopped waiting for them.
bool Batch::receive_pages() {
  const size_t started = importing_.remove_if([&](Import& import) {
    if (!import.receive(storage_)) return false;
    running_.emplace_back(shared_, std::move(import.job), std::move(import.placement));
    return true;
  });
  return started > 0;
}

// Whether a prefill under way is mostly work that this job needs too.
bool Batch::shares_prefill(const Job& job) {
  if (reuse_ == Reuse::off) return false;
  const auto tokens = std::span(job.tokens()).first(job.reusable());
  const auto helps = [&](const Job& other, int32_t reused) {
    if (other.salt() != job.salt()) return false;
    const int32_t gain = common_prefix(other.tokens(), tokens) - reused;
    return gain >= std::max(kWorthWaitingFor, (other.length() - reused) / 2);
  };
  return std::ranges::any_of(importing_,
                             [&](const Import& other) { return helps(*other.job, other.reused); }) ||
         std::ranges::any_of(running_, [&](Sequence& other) {
           return !other.decoding() && other.claim() && helps(other.job(), other.reused());
         });
}

std::optional<Placement> Batch::place(Job& job) {
  const auto reusing = [&](int32_t tokens) {
    std::optional<Placement> placement = contexts_.place(job.salt(), job.tokens(), tokens);
    if (placement && !shared_.heads_of(job).furnish(contexts_, placement->extents, 0)) placement.reset();
    return placement;
  };
  std::optional<Placement> placement = reusing(job.reusable());
  // Reused extents can hold more pages than they fill. A job that is alone must fit.
  if (!placement && stats().running == 0) placement = reusing(0);
  if (!placement) return placement;
  reserve_storage();
  if (disk_) disk_->load(job.salt(), std::span(job.tokens()).first(job.reusable()), *placement, storage_);
  return placement;
}

// Pre-empts the youngest sequences until the others have room.
void Batch::make_room() {
  for (auto sequence = running_.begin(); sequence != running_.end();) {
    if (sequence->make_room()) {
      ++sequence;
      continue;
    }
    const bool itself = &*sequence == &running_.back();
    preempt_youngest();
    if (itself) return;
  }
}

// It comes back first, and finds its entries again unless those were evicted.
void Batch::preempt_youngest() {
  const bool alone = stats().running == 1;
  // Alone and still without room, it is too fragmented, and must not find the same extents again.
  if (reuse_ != Reuse::off && !alone) running_.back().publish();
  waiting_.push_front(running_.back().release());
  running_.pop_back();
  memory_full_ = !alone;
  ++preemptions_;
}

void Batch::remove(const Sequence& sequence) {
  running_.remove_if([&](const Sequence& other) { return &other == &sequence; });
  memory_full_ = false;
}

// False if no sequence had rows to run.
bool Batch::run() {
  std::vector<Claim> claims;
  std::vector<Sequence*> claimants;
  for (Sequence& sequence : running_) {
    if (const auto claim = sequence.claim()) {
      claims.push_back(*claim);
      claimants.push_back(&sequence);
    }
  }
  if (claims.empty()) return running_.empty() && importing_.empty() && !waiting_.empty() && !memory_full_;
  const std::vector<int32_t> granted = budget_.grant(claims);
  std::vector<Segment> segments;
  std::vector<Sequence*> owners;
  for (size_t i = 0; i < claims.size(); ++i) {
    if (granted[i] == 0) continue;
    std::optional<Segment> segment = claimants[i]->segment(granted[i]);
    if (!segment) {
      preempt_youngest();
      return true;
    }
    segments.push_back(std::move(*segment));
    owners.push_back(claimants[i]);
  }
  if (speculator_) speculator_->extend(owners, segments);
  reserve_storage();
  const auto started = std::chrono::steady_clock::now();
  auto results = model_.run(segments, storage_);
  budget_.observe(std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  if (speculator_) speculator_->observe(results);

  for (size_t i = 0; i < owners.size(); ++i) {
    Sequence& sequence = *owners[i];
    const bool was_decoding = sequence.decoding();
    if (supervisor_ && supervisor_->review(sequence.job(), segments[i].end())) {
      waiting_.push_front(sequence.release());
      remove(sequence);
    } else if (const auto error = failure_of([&] {
                 sequence.advance(static_cast<int32_t>(segments[i].tokens.size()), std::move(results[i]));
               })) {
      sequence.job().report(*error);
      remove(sequence);
    } else if (sequence.decoding() && !was_decoding && reuse_ != Reuse::off) {
      sequence.publish();
    }
  }
  if (speculator_) speculator_->guess(running_);
  return true;
}

}  // namespace hysparse
