#include "engine/batch.h"

#include <algorithm>
#include <chrono>
#include <utility>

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

std::unique_ptr<DiskCache> open_disk(const EngineOptions& options, uint64_t identity, int64_t entry_bytes,
                                     std::optional<int32_t> reach) {
  if (options.cache_dir.empty() || options.reuse == Reuse::off || entry_bytes == 0) return nullptr;
  return std::make_unique<DiskCache>(options.cache_dir, options.cache_dir_bytes, identity, entry_bytes,
                                     reach);
}

}  // namespace

Batch::Batch(Backend& backend, const Plan& plan, ModelWeights weights, const EngineOptions& options,
             uint64_t identity, const Policy& policy)
    : freezing_plan_(freezing_plan(plan, policy)),
      repair_(options.repair),
      reach_(options.reuse >= Reuse::full && !policy.depends_on_positions() ? entry_reach(plan)
                                                                            : std::nullopt),
      cache_type_(cache_type_for(options, backend.traits().cache_type)),
      chunk_rows_(chunk_rows_for(backend.traits(), options, policy)),
      model_(backend, plan, std::move(weights), chunk_rows_, options.token_count),
      limits_(divide_memory(backend, freezing_plan_, options, chunk_rows_, opening_tokens(policy))),
      contexts_(limits_.growing_pages, limits_.window_pages, reach_, limits_.cells),
      storage_(backend, freezing_plan_, cache_type_, int64_t{limits_.growing_pages} * kPageSlots,
               int64_t{limits_.window_pages} * kPageSlots, contexts_.cells()),
      disk_(open_disk(options, identity, growing_entry_bytes(plan, cache_type_), reach_)),
      budget_(plan, options.prefill, chunk_rows_),
      shared_{backend, plan, freezing_plan_, options.prefill, contexts_},
      placer_(shared_, storage_, disk_.get(), options, reach_.has_value()),
      repairs_(contexts_, chunk_rows_, limits_.context_pages) {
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

void Batch::add(std::shared_ptr<Job> job) {
  stop_repairing();
  if (supervisor_) supervisor_->receive(*job);
  waiting_.push_back(std::move(job));
}

EngineStats Batch::stats() const {
  SkippingStats skipping;
  if (supervisor_) {
    skipping = supervisor_->stats();
    skipping.depths = shared_.skipping->depths();
  }
  return {.running = repairing_ ? 0 : admitted(),
          .waiting = repairing_ ? 0 : std::ssize(waiting_),
          .cache_tokens = int64_t{contexts_.used_pages()} * kPageSlots,
          .preemptions = preemptions_,
          .skipping = std::move(skipping),
          .awaiting_repair = repairs_.count(),
          .missed_splice = placer_.missed_splice()};
}

bool Batch::step() {
  bool busy = false;
  const auto error = failure_of([&] {
    busy = retire();
    continue_repairing();
    admit();
    busy = import_entries() || busy;
    make_room();
    busy = run() || busy;
  });
  if (!error) return busy;
  if (error->kind() != ErrorKind::out_of_memory || running_.empty()) {
    fail_all(*error);
    return true;
  }
  // A step writes only entries that do not count yet, so the others can take it again.
  std::shared_ptr<Job> youngest = running_.back().shared_job();
  running_.pop_back();
  turn_back(std::move(youngest), *error);
  return true;
}

// After a failure that has cost the job its place. If memory was short it tries again: once others have left,
// or, if it was alone, at once and then with no cached context in its way.
void Batch::turn_back(std::shared_ptr<Job> job, const Error& error) {
  const int shortages = admitted() == 0 ? job->note_shortage() : 0;
  if (error.kind() != ErrorKind::out_of_memory || shortages > 2) return job->report(error);
  if (shortages == 2 && !repairing_) contexts_.forget_all();
  waiting_.push_front(std::move(job));
  memory_full_ = shortages == 0;
  ++preemptions_;
}

// The back end failed, so nothing that it was working on can be trusted.
void Batch::fail_all(const Error& error) {
  running_.splice(running_.end(), saving_);
  for (Sequence& sequence : running_) sequence.job().report(error);
  running_.clear();
  for (const Import& import : importing_) import.job()->report(error);
  importing_.clear();
  if (disk_) disk_->abandon_save();
  memory_full_ = false;
}

void Batch::cancel_all() {
  for (const auto& job : waiting_) job->report_end(0);
  for (const Import& import : importing_) import.job()->report_end(0);
  running_.splice(running_.end(), saving_);
  for (Sequence& sequence : running_) sequence.job().report_end(0);
  waiting_.clear();
  importing_.clear();
  running_.clear();
}

void Batch::continue_repairing() {
  if (!repairing_ || !idle()) return;
  std::shared_ptr<Job> job = repairs_.next();
  repairing_ = job != nullptr;
  if (job) waiting_.push_back(std::move(job));
}

// What the repair has computed so far stays.
void Batch::stop_repairing() {
  if (!std::exchange(repairing_, false)) return;
  for (Sequence& sequence : running_) publish(sequence);
  if (disk_) disk_->abandon_save();
  waiting_.clear();
  importing_.clear();
  running_.clear();
  saving_.clear();
  memory_full_ = false;
  repairs_.note_interruption();
}

void Batch::publish(Sequence& sequence) {
  if (reuse() == Reuse::off) return;
  const std::optional<ContextId> context = sequence.publish();
  if (context && repair_ == Repair::on && contexts_.is_spliced(*context))
    repairs_.add(*context, sequence.job());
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
    publish(*sequence);
    saving_.splice(saving_.end(), running_, sequence);
  }
  // One block a step, so that a long context on its way to disk does not stall the others.
  while (!saving_.empty()) {
    Sequence& sequence = saving_.front();
    bool saved = true;
    // The reply is complete, so a failure costs only the saved context.
    if (disk_ && failure_of([&] {
          saved = disk_->save_some(sequence.job().salt(), sequence.exact(), sequence.slots(), storage_);
        }))
      disk_->abandon_save();
    if (!saved) return true;
    sequence.job().report_end(sequence.cache_bytes(cache_type_));
    saving_.pop_front();
    memory_full_ = false;
  }
  return false;
}

void Batch::admit() {
  for (auto next = waiting_.begin();
       next != waiting_.end() && !memory_full_ && admitted() < limits_.sequences;) {
    const std::shared_ptr<Job> job = *next;
    if (supervisor_) supervisor_->prepare(*job);
    if (shares_prefill(*job)) {
      ++next;
      continue;
    }
    const auto error = failure_of([&] {
      std::optional<Import> import = placer_.place(job, admitted() == 0);
      memory_full_ = !import;
      if (import) importing_.push_back(std::move(*import));
    });
    if (memory_full_) return;
    next = waiting_.erase(next);
    if (error) return turn_back(job, *error);
    if (const auto source = importing_.back().placement().spliced_from) repairs_.drop(*source);
  }
}

// True if a job has stopped waiting for them, or has more to read.
bool Batch::import_entries() {
  bool busy = false;
  for (auto import = importing_.begin(); import != importing_.end();) {
    const std::shared_ptr<Job> job = import->job();
    bool waits = false;
    const auto error = failure_of([&] {
      waits = !import->receive(storage_);
      if (!waits) running_.emplace_back(shared_, job, std::move(import->placement()));
    });
    busy = busy || !waits || import->reading();
    import = waits ? std::next(import) : importing_.erase(import);
    if (error) turn_back(job, *error);
  }
  return busy;
}

// Whether a prefill under way is mostly work that this job needs too.
bool Batch::shares_prefill(const Job& job) {
  if (reuse() == Reuse::off) return false;
  const auto tokens = std::span(job.tokens()).first(job.reusable());
  const auto helps = [&](const Job& other, int32_t reused) {
    if (other.salt() != job.salt()) return false;
    const int32_t gain = common_prefix(other.tokens(), tokens) - reused;
    return gain >= std::max(kWorthWaitingFor, (other.length() - reused) / 2);
  };
  return std::ranges::any_of(importing_,
                             [&](const Import& other) { return helps(*other.job(), other.reused()); }) ||
         std::ranges::any_of(running_, [&](Sequence& other) {
           return !other.decoding() && other.claim() && helps(other.job(), other.reused());
         });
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
  const bool alone = admitted() == 1;
  // Alone and still without room, it is too fragmented, and must not find the same extents again.
  if (!alone) publish(running_.back());
  waiting_.push_front(running_.back().shared_job());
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
  const std::vector<int32_t> granted = budget_.grant(claims, repairing_);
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
  placer_.reserve_storage();
  const auto started = std::chrono::steady_clock::now();
  auto results = model_.run(segments, storage_);
  budget_.observe(std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  if (speculator_) speculator_->observe(results);

  for (size_t i = 0; i < owners.size(); ++i) {
    Sequence& sequence = *owners[i];
    const bool was_decoding = sequence.decoding();
    if (supervisor_ && !repairing_ && supervisor_->review(sequence.job(), segments[i].end())) {
      waiting_.push_front(sequence.shared_job());
      remove(sequence);
    } else if (const auto error = failure_of([&] {
                 sequence.advance(static_cast<int32_t>(segments[i].tokens.size()), std::move(results[i]));
               })) {
      sequence.job().report(*error);
      remove(sequence);
    } else if (sequence.decoding() && !was_decoding) {
      publish(sequence);
    }
  }
  if (speculator_) speculator_->guess(running_);
  return true;
}

}  // namespace hysparse
