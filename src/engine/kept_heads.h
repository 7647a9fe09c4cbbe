#pragma once

#include <cstdint>

#include "cache/context_cache.h"
#include "model/skip_record.h"

namespace hysparse {

// The KV heads that one request's pages hold. A frozen head keeps a prefix, and a window.
class KeptHeads {
 public:
  // `plan` is the one whose heads can freeze. With no `record`, the request has full compute.
  KeptHeads(const Plan& plan, const SkipRecord* record, int32_t kept_prefix);

  // These are false if memory is full. The extents are those of positions from `first` on.
  bool allocate_heads(ContextCache& contexts, const Extents& extents, int32_t first) const;
  bool allocate_window_heads(ContextCache& contexts, const Extents& extents) const {
    return contexts.allocate_heads(PageKind::window, extents, frozen_);
  }

  // Whether it was made before the request had chosen. It then takes all heads for frozen.
  bool provisional() const { return provisional_; }
  // The elements that a context of this length does not keep.
  int64_t dropped_elements(int32_t length) const;

 private:
  bool provisional_;
  int32_t kept_prefix_;
  int32_t window_;
  int64_t frozen_elements_ = 0;  // of one token
  HeadList all_;
  HeadList lasting_;
  HeadList frozen_;
};

}  // namespace hysparse
