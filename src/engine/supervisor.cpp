#include "engine/supervisor.h"

#include <algorithm>
#include <bit>
#include <functional>

namespace hysparse {
namespace {

constexpr size_t kRememberedWarmups = 4096;
// Means of fewer rows say little.
constexpr int64_t kRowsToJudge = 64;
constexpr size_t kDriftRequests = 32;
constexpr int64_t kDriftOutside = 8;

std::vector<uint64_t> listed_heads(const Plan& plan, const HeadPolicy& policy) {
  std::vector<uint64_t> frozen(plan.layers.size());
  for (const auto& [layer, heads] : policy.frozen) {
    for (const int head : heads) frozen[layer] |= uint64_t{1} << head;
  }
  return frozen;
}

// Adds the KV heads whose query heads have all settled, the most settled first.
uint64_t with_settled_heads(uint64_t frozen, const HeadPolicy& policy, std::span<const Mean> entropies,
                            int kv_heads) {
  const size_t group = entropies.size() / kv_heads;
  std::vector<std::pair<double, int>> ranked;
  for (int head = 0; head < kv_heads; ++head)
    ranked.emplace_back(std::ranges::max(entropies.subspan(head * group, group), {}, &Mean::sum).value(),
                        head);
  std::ranges::sort(ranked);
  for (const auto& [entropy, head] : ranked) {
    if (entropy < policy.entropy_threshold && std::popcount(frozen) < policy.most_frozen_of(kv_heads))
      frozen |= uint64_t{1} << head;
  }
  return frozen;
}

}  // namespace

void Supervisor::receive(Job& job) {
  job.follow(policy_);
  if (job.record() == nullptr) ++stats_.requested_fallbacks;
}

Supervisor::Warmup Supervisor::warmup_of(const Job& job) const {
  return {job.salt(), {job.tokens().begin(), job.tokens().begin() + policy_.warmup_tokens}};
}

void Supervisor::prepare(Job& job) {
  SkipRecord* record = job.record();
  if (record == nullptr || !policy_.heads || !record->frozen_heads.empty()) return;
  record->warmup_entropies.clear();
  if (!policy_.watches_warmup()) {
    job.freeze(listed_heads(plan_, *policy_.heads));
  } else if (job.length() >= policy_.warmup_tokens) {
    const auto found = decisions_.find(warmup_of(job));
    if (found != decisions_.end()) job.freeze(found->second);
  }
  record->awaits_warmup = record->frozen_heads.empty();
}

void Supervisor::decide_heads(Job& job) {
  std::vector<uint64_t> frozen = listed_heads(plan_, *policy_.heads);
  // From the last growing cache on, a prompt's rows mostly do not attend, so there is nothing to go by.
  const auto growing =
      std::find_if(plan_.caches.rbegin(), plan_.caches.rend(), std::mem_fn(&CachePlan::grows));
  for (int layer = 0; growing != plan_.caches.rend() && layer < growing->layer; ++layer) {
    const CachePlan& cache = plan_.cache_of(plan_.layers[layer]);
    if (!cache.grows()) continue;
    frozen[layer] =
        with_settled_heads(frozen[layer], *policy_.heads, job.record()->warmup_entropies[layer], cache.heads);
  }
  const auto [entry, added] = decisions_.try_emplace(warmup_of(job), std::move(frozen));
  job.freeze(entry->second);
  if (added) decisions_by_age_.push_back(entry);
  if (decisions_by_age_.size() <= kRememberedWarmups) return;
  decisions_.erase(decisions_by_age_.front());
  decisions_by_age_.pop_front();
}

void Supervisor::note_range(bool outside) {
  recently_outside_.push_back(outside);
  if (recently_outside_.size() > kDriftRequests) recently_outside_.pop_front();
  stats_.drifting = std::ranges::count(recently_outside_, true) >= kDriftOutside;
}

bool Supervisor::review(Job& job, int32_t position) {
  const SkipRecord* record = job.record();
  if (record == nullptr || !policy_.skips()) return false;
  if (record->awaits_warmup && position >= policy_.warmup_tokens) decide_heads(job);

  if (policy_.range && position <= record->context && record->change.count >= kRowsToJudge) {
    const bool outside = !policy_.range->entropy.holds(record->entropy.value()) ||
                         !policy_.range->change.holds(record->change.value());
    if (outside || position == record->context) note_range(outside);
    if (outside) {
      ++stats_.out_of_range_fallbacks;
      job.fall_back(Fallback::out_of_range);
      return true;
    }
  }
  if (record->confidence.count < kRowsToJudge || record->confidence.value() >= policy_.min_confidence)
    return false;
  ++stats_.low_confidence_fallbacks;
  job.fall_back(Fallback::low_confidence);
  return true;
}

}  // namespace hysparse
