#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/checked_file.h"
#include "hysparse/request.h"

namespace hysparse {

// Entries on their way between engines. They have the form of a saved block, with a label that binds them to
// the weights, the settings, their positions and all tokens up to their end.
struct PageFormat {
  uint64_t identity = 0;
  int64_t entry_bytes = 0;

  // Writes the header of `pages`, whose entries are in their place behind it.
  void seal(std::span<const Token> prompt, int32_t first, std::span<std::byte> pages) const;
  // The entries within `pages`. Throws an Error unless they are this prompt's, from `first` on.
  Bytes unpack(std::span<const Token> prompt, int32_t first, Bytes pages) const;
};

}  // namespace hysparse
