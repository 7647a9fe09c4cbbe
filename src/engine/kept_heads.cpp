#include "engine/kept_heads.h"

#include <algorithm>

#include "plan/demand.h"

namespace hysparse {

KeptHeads::KeptHeads(const Plan& plan, const SkipRecord* record, int32_t kept_prefix)
    : provisional_(record != nullptr && record->awaits_warmup),
      kept_prefix_(kept_prefix),
      window_(longest_window(plan) + window_slack(plan)) {
  if (heads_in_head_pages(plan) == 0) return;
  for (const CachePlan& cache : plan.caches) {
    for (int head = 0; cache.grows() && head < cache.heads; ++head) {
      const bool frozen = record != nullptr && cache.recent > 0 &&
                          (provisional_ || (record->frozen_heads[cache.layer] >> head & 1) != 0);
      all_.push_back(static_cast<int32_t>(all_.size()));
      (frozen ? frozen_ : lasting_).push_back(all_.back());
      if (frozen) frozen_elements_ += cache.key.dim + cache.value.dim;
    }
  }
}

bool KeptHeads::allocate_heads(ContextCache& contexts, const Extents& extents, int32_t first) const {
  return contexts.allocate_heads(PageKind::growing, extents.slice(0, kept_prefix_ - first), all_) &&
         contexts.allocate_heads(PageKind::growing, extents, lasting_);
}

int64_t KeptHeads::dropped_elements(int32_t length) const {
  return frozen_elements_ * std::max<int64_t>(0, int64_t{length} - kept_prefix_ - window_);
}

}  // namespace hysparse
