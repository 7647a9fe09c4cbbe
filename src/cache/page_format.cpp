#include "cache/page_format.h"

#include <algorithm>
#include <stdexcept>

#include "base/fail.h"

namespace hysparse {
namespace {

std::string page_label(const PageFormat& format, std::span<const Token> prompt, int32_t first,
                       int64_t bytes) {
  const int64_t count = bytes / std::max<int64_t>(format.entry_bytes, 1);
  const int64_t end = std::clamp<int64_t>(first + count, 0, std::ssize(prompt));
  return chain_hash(concat(format.identity, '/', first, '/', end), std::as_bytes(prompt.first(end)));
}

}  // namespace

void PageFormat::seal(std::span<const Token> prompt, int32_t first, std::span<std::byte> pages) const {
  const Bytes entries = pages.subspan(kCheckedHeaderBytes);
  std::ranges::copy(checked_header(page_label(*this, prompt, first, std::ssize(entries)), entries),
                    pages.begin());
}

Bytes PageFormat::unpack(std::span<const Token> prompt, int32_t first, Bytes pages) const {
  try {
    return checked_payload(page_label(*this, prompt, first, std::ssize(pages) - kCheckedHeaderBytes), pages);
  } catch (const std::runtime_error& error) {
    fail(ErrorKind::invalid_argument, "a block of cache pages is refused: ", error.what());
  }
}

}  // namespace hysparse
