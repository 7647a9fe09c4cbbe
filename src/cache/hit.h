#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "hysparse/request.h"

namespace hysparse {

using ContextId = uint64_t;

// Positions [first, first + length) of the prompt have the tokens of `context` from `source` on.
struct Hit {
  int32_t first = 0;
  int32_t length = 0;
  ContextId context = 0;
  int32_t source = 0;

  int32_t end() const { return first + length; }
  int32_t shift() const { return first - source; }
  bool is_prefix() const { return first == 0 && source == 0; }
  // Its part within these positions of the prompt.
  Hit between(int32_t from, int32_t to) const {
    from = std::max(from, first);
    return {from, std::max(0, std::min(to, end()) - from), context, from - shift()};
  }
};

inline int32_t total_length(std::span<const Hit> hits) {
  int32_t total = 0;
  for (const Hit& hit : hits) total += hit.length;
  return total;
}

inline int32_t common_prefix(std::span<const Token> a, std::span<const Token> b) {
  return static_cast<int32_t>(std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin());
}

}  // namespace hysparse
