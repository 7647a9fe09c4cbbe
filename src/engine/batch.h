#pragma once

#include <map>
#include <memory>
#include <optional>

#include "cache/disk_cache.h"
#include "engine/import.h"
#include "engine/memory.h"
#include "engine/placer.h"
#include "engine/repairs.h"
#include "engine/sequence.h"
#include "engine/speculator.h"
#include "engine/supervisor.h"
#include "model/model.h"
#include "scheduler/scheduler.h"

namespace hysparse {

// Continuous batching: does for each job what the scheduler decides, a step at a time. One thread uses it.
class Batch {
 public:
  // The back end and the plan must outlive it. `identity` is a hash of the weights and their settings.
  Batch(Backend& backend, const Plan& plan, ModelWeights weights, const EngineOptions& options,
        uint64_t identity, const Policy& policy);

  Reuse reuse() const { return placer_.reuse(); }
  int64_t capacity() const { return int64_t{limits_.context_pages} * kPageSlots; }
  int64_t bytes_per_token() const { return growing_entry_bytes(shared_.plan, cache_type_); }
  int32_t sequence_limit() const { return limits_.sequences; }
  EngineStats stats() const;

  // Only while no job is here. Later jobs need other salts, unless the policy gives their prompts equal
  // entries. It must have the same `freezing_plan` as the first.
  void follow(const Policy& policy, const std::string& trace_path);

  void attach(Hooks& hooks) { model_.attach(hooks); }

  // Takes all the caches' memory now, so that no step pays for its growth.
  void reserve_all() { storage_.reserve_all(); }

  void add(std::shared_ptr<Job> job);
  // False if nothing can happen until a job arrives or an owner acts. Failures go to the jobs concerned.
  bool step();
  void cancel_all();

  // Whether it has no job, and spliced contexts to read again.
  bool could_repair() const { return entries_.empty() && repairs_.count() > 0; }
  // Has the next steps do that, until a job is added.
  void start_repairing() { repairing_ = true; }

 private:
  using Stage = Scheduler::Stage;

  // It has an import while it loads, and a sequence from then on.
  struct Entry {
    std::shared_ptr<Job> job;
    std::optional<Import> import;
    std::optional<Sequence> sequence;
  };

  Job& job_of(JobId id) { return *entries_.at(id).job; }
  Sequence& sequence_of(JobId id) { return entries_.at(id).sequence.value(); }
  void enqueue(std::shared_ptr<Job> job);
  void release(JobId id);
  void remove(JobId id);
  void turn_back(JobId id, const Error& error);

  void stop_repairing();
  void publish(Sequence& sequence);
  bool retire();
  Scheduler::Offer offer(JobId id, bool alone);
  bool import_entries();
  bool shares_prefill(const Job& job);
  void evict(JobId id, bool alone);
  bool run();
  bool take_results(JobId id, const Segment& segment, std::vector<ScoredToken> results);

  Plan freezing_plan_;
  Repair repair_;
  std::optional<int32_t> reach_;
  DType cache_type_;
  int chunk_rows_;
  Model model_;
  CacheLimits limits_;
  ContextCache contexts_;
  CacheStorage storage_;
  std::unique_ptr<DiskCache> disk_;  // null without a cache directory
  StepBudget budget_;
  Shared shared_;
  Placer placer_;
  Repairs repairs_;
  std::optional<Supervisor> supervisor_;
  std::optional<Speculator> speculator_;
  Scheduler scheduler_;
  std::map<JobId, Entry> entries_;
  bool repairing_ = false;  // the only job here, if any, is then a repair
};

}  // namespace hysparse
