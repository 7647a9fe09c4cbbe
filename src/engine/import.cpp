#include "engine/import.h"

#include <algorithm>

namespace hysparse {

Import::Import(std::unique_ptr<Job> admitted, Placement its_placement)
    : job(std::move(admitted)),
      placement(std::move(its_placement)),
      reused(placement.reused()),
      slots_(placement.extents.slots()) {
  std::vector<Positions> gaps = unknown({0, job->reusable()});
  for (const Positions& gap : gaps) missing_ += gap.end - gap.first;
  job->inbox()->ask(std::move(gaps));
}

bool Import::receive(CacheStorage& storage) {
  PageInbox& inbox = *job->inbox();
  // Read first, so that all that came before the owner closed it is stored.
  const bool open = inbox.open();
  for (const auto& [positions, entries] : inbox.collect()) {
    // Known entries may be shared with other sequences, and must not be written.
    for (const auto [first, end] : unknown({positions.first, std::min(positions.end, job->reusable())})) {
      storage.write(std::span(slots_).subspan(first, end - first), entries, first - positions.first,
                    positions.end - positions.first);
      std::fill(placement.known.begin() + first, placement.known.begin() + end, true);
      missing_ -= end - first;
    }
  }
  if (open && missing_ > 0 && !job->ending()) return false;
  inbox.close();
  return true;
}

std::vector<Positions> Import::unknown(Positions within) const {
  std::vector<Positions> gaps;
  for (int32_t position = within.first; position < within.end; ++position) {
    if (placement.known[position]) continue;
    if (gaps.empty() || gaps.back().end < position) gaps.push_back({position, position});
    ++gaps.back().end;
  }
  return gaps;
}

}  // namespace hysparse
