#include "engine/resumption.h"

#include <algorithm>

namespace hysparse {

Resumption::Resumption(ContextCache& contexts, StateStorage& storage, DiskCache* disk, const Job& job)
    : contexts_(contexts), storage_(storage), disk_(disk), last_(std::min(job.reusable(), job.length() - 1)) {
  const auto tokens = std::span(job.tokens()).first(last_);
  for (const Hit& prefix : contexts.index().prefixes(job.salt(), tokens)) {
    const int32_t end = std::min(prefix.length, contexts.index().exact(prefix.context));
    for (const SnapshotChain& each : snapshots_of(contexts.states_of(prefix.context))) {
      if (!each->exact || each->position > end || each->position <= exact_) continue;
      source_ = contexts.states_of(prefix.context);
      chain_ = each;
      exact_ = each->position;
    }
  }
  for (const Hit& prefix : disk != nullptr ? disk->find(job.salt(), tokens) : std::vector<Hit>()) {
    for (Snapshot& loaded : states_within(prefix.between(exact_, last_), true)) {
      loaded.earlier = chain_;
      chain_ = contexts.states().add(std::move(loaded));
      exact_ = chain_->position;
    }
  }
}

// In order, with their positions in the prompt. From disk, only the last.
std::vector<Snapshot> Resumption::states_within(const Hit& hit, bool saved) {
  if (saved) {
    const std::optional<Snapshot> loaded = disk_->load_state(hit, contexts_.states(), storage_);
    return loaded ? std::vector{*loaded} : std::vector<Snapshot>();
  }
  std::vector<Snapshot> found;
  for (const SnapshotChain& each : snapshots_of(contexts_.states_of(hit.context))) {
    const int32_t position = each->position + hit.shift();
    if (position > hit.first && position <= hit.end()) found.insert(found.begin(), {position, each->state});
  }
  return found;
}

void Resumption::splice(std::vector<Hit>& hits, bool saved) {
  for (Hit& hit : hits) {
    std::vector<Snapshot> states = states_within(hit.between(exact_, last_), saved);
    hit = hit.between(exact_, states.empty() ? 0 : states.back().position);
    for (Snapshot& state : states) {
      state.earlier = chain_;
      state.exact = false;
      state.branch = &state == &states.back();
      chain_ = contexts_.states().add(std::move(state));
    }
    if (!saved && !states.empty()) source_ = contexts_.states_of(hit.context);
  }
  std::erase_if(hits, [](const Hit& hit) { return hit.length == 0; });
}

SnapshotChain Resumption::commit() {
  for (const SnapshotChain& each : snapshots_of(source_)) each->branch = false;
  if (chain_) chain_->branch = true;
  contexts_.states().touch(chain_);
  return chain_;
}

}  // namespace hysparse
