#include "engine/import.h"

#include <algorithm>
#include <chrono>
#include <limits>

namespace hysparse {
namespace {

// The spliced entries follow all the exact ones.
std::vector<ReusedRange> reused_ranges(const Placement& placement) {
  std::vector<ReusedRange> ranges;
  int32_t exact_left = placement.reused() - placement.spliced;
  for (int32_t position = 0; position < std::ssize(placement.known); ++position) {
    if (!placement.known[position]) continue;
    const bool spliced = exact_left-- <= 0;
    if (ranges.empty() || ranges.back().end < position || ranges.back().spliced != spliced)
      ranges.push_back({position, position, spliced});
    ++ranges.back().end;
  }
  return ranges;
}

}  // namespace

Import::Import(std::shared_ptr<Job> job, Placement placement, DiskCache* disk, std::deque<BlockRead> reads)
    : job_(std::move(job)),
      placement_(std::move(placement)),
      disk_(disk),
      reads_(std::move(reads)),
      reused_(placement_.reused()) {
  if (reading() || job_->awaits_pages()) slots_ = placement_.extents.slots();
}

bool Import::receive(CacheStorage& storage) {
  if (!awaits_pages_) {
    read_some(storage);
    if (reading()) return false;
    finish_reading();
  }
  return !awaits_pages_ || receive_pages(storage);
}

// Others' steps go on in between.
void Import::read_some(CacheStorage& storage) {
  constexpr std::chrono::milliseconds kTurn{20};
  const auto started = std::chrono::steady_clock::now();
  if (job_->ending()) reads_.clear();
  for (; reading() && std::chrono::steady_clock::now() - started < kTurn; reads_.pop_front()) {
    if (!disk_->load(reads_.front(), slots_, storage)) continue;
    for (const auto& [hit, spliced] : reads_.front().parts) {
      std::fill_n(placement_.known.begin() + hit.first, hit.length, true);
      if (!spliced) continue;
      placement_.spliced += hit.length;
      const auto slots = std::span(slots_).subspan(hit.first, hit.length);
      if (hit.shift() != 0) storage.move(slots, slots, hit.shift());
    }
  }
}

void Import::finish_reading() {
  // A block that could not be read leaves a gap, and what fills it may not be exact.
  const auto known = placement_.known.begin();
  placement_.exact = placement_.spliced == 0
                         ? std::numeric_limits<int32_t>::max()
                         : static_cast<int32_t>(std::find(known, known + placement_.exact, false) - known);
  reused_ = placement_.reused();
  job_->note_reuse(reused_ranges(placement_));
  awaits_pages_ = job_->awaits_pages();
  if (!awaits_pages_) return;
  std::vector<Positions> gaps = unknown({0, job_->reusable()});
  for (const Positions& gap : gaps) missing_ += gap.end - gap.first;
  job_->inbox()->ask(std::move(gaps));
}

bool Import::receive_pages(CacheStorage& storage) {
  PageInbox& inbox = *job_->inbox();
  // Read first, so that all that came before the owner closed it is stored.
  const bool open = inbox.open();
  for (const auto& [positions, entries] : inbox.collect()) {
    // Known entries may be shared with other sequences, and must not be written.
    for (const auto [first, end] : unknown({positions.first, std::min(positions.end, job_->reusable())})) {
      storage.write(std::span(slots_).subspan(first, end - first), entries, first - positions.first,
                    positions.end - positions.first);
      std::fill(placement_.known.begin() + first, placement_.known.begin() + end, true);
      missing_ -= end - first;
    }
  }
  if (open && missing_ > 0 && !job_->ending()) return false;
  inbox.close();
  return true;
}

std::vector<Positions> Import::unknown(Positions within) const {
  std::vector<Positions> gaps;
  for (int32_t position = within.first; position < within.end; ++position) {
    if (placement_.known[position]) continue;
    if (gaps.empty() || gaps.back().end < position) gaps.push_back({position, position});
    ++gaps.back().end;
  }
  return gaps;
}

}  // namespace hysparse
