#include "engine/batch.h"

#include <algorithm>
#include <chrono>
#include <functional>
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
                                     std::optional<int32_t> reach, int64_t state_bytes, int32_t tile) {
  if (options.cache_dir.empty() || options.reuse == Reuse::off || entry_bytes == 0) return nullptr;
  return std::make_unique<DiskCache>(options.cache_dir, options.cache_dir_bytes, identity, entry_bytes, reach,
                                     state_bytes, tile);
}

}  // namespace

Batch::Batch(Backend& backend, const Plan& plan, ModelWeights weights, const EngineOptions& options,
             uint64_t identity, const Policy& policy)
    : freezing_plan_(freezing_plan(plan, policy)),
      repair_(options.repair),
      reach_(options.reuse >= Reuse::full && !policy.depends_on_positions() ? entry_reach(plan)
                                                                            : std::nullopt),
      cache_type_(cache_type_for(options, backend.traits().cache_type)),
      chunk_rows_(chunk_rows_for(backend, plan, options, policy)),
      model_(backend, plan, std::move(weights), chunk_rows_, options.token_count),
      limits_(divide_memory(backend, freezing_plan_, options, chunk_rows_, kept_prefix_of(policy))),
      contexts_(limits_.growing_pages, limits_.window_pages, reach_, limits_.head_pages, limits_.state_slots),
      storage_(backend, freezing_plan_, cache_type_, int64_t{limits_.growing_pages} * kPageSlots,
               int64_t{limits_.window_pages} * kPageSlots, contexts_.head_pages(), limits_.state_slots),
      disk_(open_disk(options, identity, growing_entry_bytes(plan, cache_type_), reach_,
                      recurrent_bytes(plan), policy.prefill ? kTileRows : 1)),
      budget_(plan, options.prefill, chunk_rows_),
      shared_{backend, plan, freezing_plan_, options.prefill, contexts_},
      placer_(shared_, storage_, disk_.get(), options, reach_.has_value()),
      repairs_(contexts_, chunk_rows_, limits_.context_pages),
      scheduler_(limits_.sequences) {
  if (options.speculation != Speculation::off)
    speculator_.emplace(shared_, model_, options, limits_, chunk_rows_);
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
  enqueue(std::move(job));
}

void Batch::enqueue(std::shared_ptr<Job> job) { entries_[scheduler_.add()].job = std::move(job); }

void Batch::release(JobId id) {
  entries_.at(id).import.reset();
  entries_.at(id).sequence.reset();
}

void Batch::remove(JobId id) {
  if (disk_ && scheduler_.count(Stage::saving) > 0 && scheduler_.in(Stage::saving).front() == id)
    disk_->abandon_save();
  scheduler_.remove(id);
  entries_.erase(id);
}

EngineStats Batch::stats() const {
  SkippingStats skipping;
  if (supervisor_) {
    skipping = supervisor_->stats();
    skipping.depths = shared_.skipping->depths();
  }
  return {.running = repairing_ ? 0 : scheduler_.admitted(),
          .waiting = repairing_ ? 0 : scheduler_.count(Stage::waiting),
          .cache_tokens = int64_t{contexts_.used_pages()} * kPageSlots,
          .preemptions = scheduler_.preemptions(),
          .skipping = std::move(skipping),
          .awaiting_repair = repairs_.count(),
          .missed_splice = placer_.missed_splice()};
}

bool Batch::step() {
  bool busy = false;
  const auto error = failure_of([&] {
    busy = retire();
    if (repairing_ && entries_.empty()) {
      std::shared_ptr<Job> repair = repairs_.next();
      repairing_ = repair != nullptr;
      if (repair) enqueue(std::move(repair));
    }
    scheduler_.admit(std::bind_front(&Batch::offer, this));
    busy = import_entries() || busy;
    scheduler_.make_room([&](JobId id) { return sequence_of(id).make_room(); },
                         std::bind_front(&Batch::evict, this));
    busy = run() || busy;
  });
  if (!error) return busy;
  if (error->kind() == ErrorKind::out_of_memory && scheduler_.count(Stage::running) > 0) {
    // A step writes only state that does not count yet, so the others can take it again.
    turn_back(scheduler_.in(Stage::running).back(), *error);
    return true;
  }
  // The back end failed, so nothing that it was working on can be trusted.
  for (const Stage stage : {Stage::loading, Stage::running, Stage::saving}) {
    for (const JobId id : scheduler_.in(stage)) {
      job_of(id).report(*error);
      remove(id);
    }
  }
  return true;
}

// After a failure that has cost the job its place.
void Batch::turn_back(JobId id, const Error& error) {
  using Retry = Scheduler::Retry;
  release(id);
  const Retry retry = error.kind() == ErrorKind::out_of_memory ? scheduler_.note_shortage(id) : Retry::never;
  if (retry == Retry::with_empty_cache && !repairing_) contexts_.forget_all();
  if (retry != Retry::never) return;
  job_of(id).report(error);
  remove(id);
}

void Batch::cancel_all() {
  while (!entries_.empty()) {
    job_of(entries_.begin()->first).report_end(0);
    remove(entries_.begin()->first);
  }
}

// What the repair has computed so far stays.
void Batch::stop_repairing() {
  if (!std::exchange(repairing_, false)) return;
  for (const JobId id : scheduler_.in(Stage::running)) publish(sequence_of(id));
  cancel_all();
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
  for (const JobId id : scheduler_.in(Stage::waiting)) {
    if (!job_of(id).ending()) continue;
    job_of(id).report_end(0);
    remove(id);
  }
  for (const JobId id : scheduler_.in(Stage::running)) {
    if (!job_of(id).ending()) continue;
    publish(sequence_of(id));
    scheduler_.move_on(id);
  }
  // One file a step, so that a long context on its way to disk does not stall the others.
  for (const JobId id : scheduler_.in(Stage::saving)) {
    Sequence& sequence = sequence_of(id);
    bool saved = true;
    // The reply is complete, so a failure costs only the saved context.
    failure_of([&] {
      saved = !disk_ || disk_->save_some(job_of(id).salt(), sequence.exact(), sequence.slots(), storage_,
                                         sequence.states());
    });
    if (!saved) return true;
    job_of(id).report_end(sequence.cache_bytes(cache_type_));
    remove(id);
  }
  return false;
}

Scheduler::Offer Batch::offer(JobId id, bool alone) {
  using Offer = Scheduler::Offer;
  Entry& entry = entries_.at(id);
  if (supervisor_) supervisor_->prepare(*entry.job);
  if (shares_prefill(*entry.job)) return Offer::deferred;
  if (const auto error = failure_of([&] { entry.import = placer_.place(entry.job, alone); })) {
    turn_back(id, *error);
    return Offer::failed;
  }
  if (!entry.import) return Offer::no_room;
  if (const auto source = entry.import->placement().spliced_from) repairs_.drop(*source);
  return Offer::taken;
}

// True if a job has stopped waiting for them, or has more to read.
bool Batch::import_entries() {
  bool busy = false;
  for (const JobId id : scheduler_.in(Stage::loading)) {
    Entry& entry = entries_.at(id);
    Import& import = entry.import.value();
    const auto error = failure_of([&] {
      if (import.receive(storage_)) entry.sequence.emplace(shared_, entry.job, std::move(import.placement()));
    });
    busy = busy || error || entry.sequence || import.reading();
    if (error) {
      turn_back(id, *error);
    } else if (entry.sequence) {
      entry.import.reset();
      scheduler_.move_on(id);
    }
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
  for (auto& [id, other] : entries_) {
    if (other.import && helps(*other.job, other.import->reused())) return true;
    std::optional<Sequence>& sequence = other.sequence;
    if (sequence && !sequence->decoding() && !other.job->ending() && sequence->claim() &&
        helps(*other.job, sequence->reused()))
      return true;
  }
  return false;
}

// It finds its entries again, unless those are evicted. Alone and still without room, it is too fragmented,
// and must not find the same extents.
void Batch::evict(JobId id, bool alone) {
  if (!alone) publish(sequence_of(id));
  release(id);
}

// False if no sequence had rows to run.
bool Batch::run() {
  std::vector<Claim> claims;
  std::vector<JobId> claimants;
  for (const JobId id : scheduler_.in(Stage::running)) {
    if (const auto claim = sequence_of(id).claim()) {
      claims.push_back(*claim);
      claimants.push_back(id);
    }
  }
  if (claims.empty()) return scheduler_.admitted() == 0 && scheduler_.could_admit();
  const std::vector<int32_t> granted = budget_.grant(claims, repairing_);
  std::vector<Segment> segments;
  std::vector<JobId> ids;
  std::vector<Sequence*> owners;
  for (size_t i = 0; i < claims.size(); ++i) {
    if (granted[i] == 0) continue;
    std::optional<Segment> segment = sequence_of(claimants[i]).segment(granted[i]);
    if (!segment) {
      scheduler_.preempt_youngest(std::bind_front(&Batch::evict, this));
      return true;
    }
    segments.push_back(std::move(*segment));
    owners.push_back(&sequence_of(ids.emplace_back(claimants[i])));
  }
  if (speculator_) speculator_->extend(owners, segments);
  for (size_t i = 0; reuse() != Reuse::off && i < owners.size(); ++i)
    owners[i]->add_snapshots(segments[i], placer_.tail());
  placer_.reserve_storage();
  const auto started = std::chrono::steady_clock::now();
  auto results = model_.run(segments, storage_);
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  budget_.observe(seconds);

  std::vector<Sequence*> running;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (take_results(ids[i], segments[i], std::move(results[i]))) running.push_back(owners[i]);
  }
  // The tokens count already, so a failure costs only the guesses.
  if (speculator_) failure_of([&] { speculator_->guess(running, seconds); });
  for (Sequence* sequence : running) {
    if (sequence->job().masked()) sequence->job().report_news();
  }
  return true;
}

// False if the job has lost its sequence.
bool Batch::take_results(JobId id, const Segment& segment, std::vector<ScoredToken> results) {
  if (supervisor_ && !repairing_ && supervisor_->review(job_of(id), segment.end())) {
    release(id);
    scheduler_.restart(id);
    return false;
  }
  Sequence& sequence = sequence_of(id);
  const bool was_decoding = sequence.decoding();
  const auto rows = static_cast<int32_t>(segment.tokens.size());
  if (const auto error = failure_of([&] { sequence.advance(rows, std::move(results)); })) {
    job_of(id).report(*error);
    remove(id);
    return false;
  }
  // The owner of a masked job gets its tokens together with the next guesses.
  if (!job_of(id).masked()) job_of(id).report_news();
  if (sequence.decoding() && !was_decoding) publish(sequence);
  return true;
}

}  // namespace hysparse
