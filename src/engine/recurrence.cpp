#include "engine/recurrence.h"

#include <algorithm>
#include <map>

namespace hysparse {
namespace {

// A template adds a few tokens after the last message. Without one, the same prompt needs a snapshot of its
// own.
constexpr int32_t kNearTheEnd = 32;

// From where the next turn goes on if it has another reply, or the same one without its reasoning.
int32_t branch_of(const Job& job) {
  const int32_t last = job.prompt_length() - 1;
  for (int32_t position = last; position > 0 && position > last - kNearTheEnd; --position) {
    if (job.ends_message(position)) return position;
  }
  return last;
}

}  // namespace

Recurrence::Recurrence(StatePool& pool, const SnapshotChain& offered, int32_t known, int32_t exact)
    : pool_(pool), exact_(exact), offered_(snapshots_of(offered)) {
  // Entries that could not be loaded leave a gap. No exact pass may start after it, since its state could go
  // in the meantime.
  std::erase_if(offered_, [&](const SnapshotChain& each) {
    return each->exact ? each->position > known : each->position <= exact;
  });
}

std::vector<int32_t> Recurrence::positions() const {
  std::vector<int32_t> positions;
  for (const SnapshotChain& each : offered_) positions.push_back(each->position);
  return positions;
}

void Recurrence::resume(int32_t position) {
  for (; !offered_.empty() && offered_.back()->position <= position; offered_.pop_back()) {
    const SnapshotChain& next = offered_.back();
    // Approximate ones are this sequence's own copies. If one has gone since, an earlier state stands in.
    if (!next->exact) next->earlier = chain_;
    if (next->state) state_ = next->state;
    chain_ = next;
  }
  position_ = position;
}

bool Recurrence::add_stop(Segment& segment) {
  if (segment.stops.empty()) pending_.clear();
  StateSlot slot = pool_.take();
  if (!slot) return false;
  pending_.push_back({{segment.stops.empty() ? segment.end() : segment.end() + 1, std::move(slot)}});
  list_stops(segment);
  return true;
}

void Recurrence::add_snapshots(Segment& segment, const Job& job, int32_t tail) {
  const Tiles tiles = job.tiles();
  const int32_t branch = tiles.start_of(std::min(branch_of(job), job.shareable()));
  std::multimap<int64_t, Snapshot, std::greater<>> wanted;
  int32_t previous = chain_ ? chain_->position : 0;
  for (int32_t position = tiles.end_of(position_); position <= segment.end();
       position = tiles.end_of(position)) {
    bool boundary = false;
    for (int32_t each = position; each < std::min(tiles.end_of(position), job.prompt_length()); ++each)
      boundary = boundary || job.ends_message(each);
    const bool before_tail =
        tail > 0 && position == tiles.start_of(job.prompt_length() - 1 - tail) && position - previous > tail;
    if (!boundary && !before_tail && position != branch && position % Snapshot::kInterval != 0) continue;
    Snapshot snapshot{.position = position, .branch = position == branch};
    wanted.emplace(worth_of(snapshot) - std::exchange(previous, position), snapshot);
  }
  for (auto& [worth, snapshot] : wanted) {
    const int32_t position = snapshot.position;
    const auto same =
        std::ranges::find(pending_, position, [](const Pending& each) { return each.snapshot.position; });
    snapshot.state = same != pending_.end() ? same->snapshot.state : pool_.take_for(worth);
    if (snapshot.state)
      (same != pending_.end() ? *same : pending_.emplace_back()) = {std::move(snapshot), true};
  }
  list_stops(segment);
}

void Recurrence::list_stops(Segment& segment) {
  std::ranges::sort(pending_, {}, [](const Pending& each) { return each.snapshot.position; });
  segment.state = state_ ? *state_ : kNoSlot;
  segment.stops.clear();
  for (const Pending& each : pending_)
    segment.stops.push_back({each.snapshot.position - position_, *each.snapshot.state});
}

void Recurrence::advance(int32_t position) {
  position_ = position;
  auto next = pending_.begin();
  for (; next != pending_.end() && next->snapshot.position <= position; ++next) {
    state_ = next->snapshot.state;
    if (next->kept) add(std::move(next->snapshot));
  }
  pending_.erase(pending_.begin(), next);
}

void Recurrence::add(Snapshot snapshot) {
  snapshot.earlier = chain_;
  snapshot.exact = snapshot.position <= exact_;
  chain_ = pool_.add(std::move(snapshot));
}

SnapshotChain Recurrence::keep(bool branch) {
  if (chain_ && chain_->state && chain_->position == position_) {
    chain_->branch = chain_->branch || branch;
  } else if (state_) {
    add({.position = position_, .state = state_, .branch = branch});
  }
  return chain_;
}

}  // namespace hysparse
