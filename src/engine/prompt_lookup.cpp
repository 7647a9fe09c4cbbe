#include "engine/prompt_lookup.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "base/integers.h"

namespace hysparse {
namespace {

constexpr int kShortestMatch = 2;
constexpr int kLongMatch = 32;  // no longer one is looked for
constexpr int kMostCandidates = 64;

}  // namespace

void Acceptance::fade(double share) {
  hits_ *= share;
  trials_ *= share;
}

void Acceptance::add(bool right) {
  fade(0.98);
  hits_ += right ? 1 : 0;
  ++trials_;
}

Acceptance& PromptLookup::acceptance_after(int length) {
  return acceptances_[std::bit_width<uint32_t>(std::min(length, kLongMatch)) - 2];
}

int32_t& PromptLookup::bucket(std::span<const Token> context, int32_t end) {
  const uint64_t pair =
      static_cast<uint64_t>(context[end - 2]) << 32 | static_cast<uint32_t>(context[end - 1]);
  return latest_[scramble(pair) & (latest_.size() - 1)];
}

// All pairs but the last, which nothing follows yet.
void PromptLookup::index(std::span<const Token> context) {
  if (latest_.size() < context.size() / 4) previous_.clear();
  if (previous_.empty()) {
    latest_.assign(std::bit_ceil(context.size() / 2 + 1024), 0);
    previous_.resize(kShortestMatch);
  }
  while (previous_.size() < context.size()) {
    const auto end = static_cast<int32_t>(previous_.size());
    previous_.push_back(std::exchange(bucket(context, end), end));
  }
}

// Of equally long matches it takes the nearest to the last one, since a copy goes on after an edit.
void PromptLookup::search(std::span<const Token> context) {
  index(context);
  const int32_t last = source_ > 0 ? source_ : seen_;
  int32_t end = bucket(context, seen_);
  for (int tried = 0; end != 0 && tried < kMostCandidates; ++tried, end = previous_[end]) {
    int32_t length = 0;
    while (length < std::min(end, kLongMatch) && context[end - 1 - length] == context[seen_ - 1 - length])
      ++length;
    const bool nearer = length == length_ && std::abs(end - last) < std::abs(source_ - last);
    if (length >= kShortestMatch && (length > length_ || nearer))
      std::tie(source_, length_) = std::pair(end, length);
  }
}

Proposal PromptLookup::propose(std::span<const Token> context, int most) {
  for (; length_ > 0 && seen_ < std::ssize(context); ++seen_) {
    const bool right = context[source_++] == context[seen_];
    acceptance_after(length_).add(right);
    length_ = right ? length_ + 1 : 0;
  }
  seen_ = static_cast<int32_t>(context.size());
  if (length_ < kLongMatch && seen_ > kShortestMatch) search(context);

  Proposal proposal;
  double chance = 1;
  for (int ahead = 0; length_ > 0 && ahead < most; ++ahead) {
    const int32_t from = source_ + ahead;
    const Token token = from < seen_ ? context[from] : proposal.tokens[from - seen_];
    proposal.tokens.push_back(token);
    proposal.chances.push_back(chance *= acceptance_after(length_ + ahead).rate());
  }
  return proposal;
}

}  // namespace hysparse
