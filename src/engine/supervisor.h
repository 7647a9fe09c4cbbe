#pragma once

#include <deque>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "engine/job.h"
#include "plan/policy.h"

namespace hysparse {

// Watches over the requests that run under a policy: which heads each freezes, what it may share with others,
// and when it must fall back to full compute.
class Supervisor {
 public:
  // Both must outlive it.
  Supervisor(const Plan& plan, const Policy& policy) : plan_(plan), policy_(policy) {}

  void receive(Job& job);
  // Before a job is placed in the cache, each time: it takes over the decisions of an equal warm-up.
  void prepare(Job& job);
  // After a step of the job's that ended at `position`. True if it must start again, with full compute.
  bool review(Job& job, int32_t position);

  SkippingStats stats() const { return stats_; }

 private:
  using Warmup = std::pair<std::string, std::vector<Token>>;  // the salt and the tokens

  Warmup warmup_of(const Job& job) const;
  void decide_heads(Job& job);
  void note_range(bool outside);

  const Plan& plan_;
  const Policy& policy_;
  std::map<Warmup, std::vector<uint64_t>> decisions_;
  std::deque<std::map<Warmup, std::vector<uint64_t>>::iterator> decisions_by_age_;
  std::deque<bool> recently_outside_;
  SkippingStats stats_;
};

}  // namespace hysparse
