// Finds what survives of an earlier context in an edited prompt. Integers only.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "cache/hit.h"

namespace hysparse {

class Aligner {
 public:
  // The prompt must outlive it.
  explicit Aligner(std::span<const Token> prompt) : prompt_(prompt) {}

  // Runs of equal tokens, disjoint and in the order of both. Only their common prefix, if too little else is
  // equal for the prompt to be an edit of that context.
  std::vector<Hit> align(ContextId id, std::span<const Token> earlier);

 private:
  void index_prompt();
  std::vector<Hit> matches(ContextId id, std::span<const Token> earlier, int32_t prefix) const;

  std::span<const Token> prompt_;
  std::vector<std::pair<uint64_t, int32_t>> seeds_;  // each position with the hash of its next tokens, sorted
};

// What is computed even though it survives.
struct SpliceMargins {
  int32_t seam = 0;         // at the start of each hit after an edit
  int32_t tail = 0;         // at the end of the prompt
  int32_t kept_prefix = 0;  // at its start, where pages hold more heads than later ones
};

// The parts of an alignment that are worth keeping, for a prompt of `length` whose first `known` entries are
// there already. The margins do not apply to the common prefix, which no edit has touched.
std::vector<Hit> trim(std::span<const Hit> alignment, const SpliceMargins& margins, int32_t known,
                      int32_t length);

}  // namespace hysparse
