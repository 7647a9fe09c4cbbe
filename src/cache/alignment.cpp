#include "cache/alignment.h"

#include <algorithm>
#include <functional>

namespace hysparse {
namespace {

// The earlier context is looked up in seeds of this many tokens, so every run of twice as many is found.
constexpr int32_t kSeedTokens = 16;
// A seed of a repetitive log is in many places. Only the nearest to the last match are tried, on each side.
constexpr int64_t kNearestPlaces = 2 * kSeedTokens;
// Each costs a pass of its own, and ordering them takes quadratic time.
constexpr size_t kMostMatches = 512;
// Another conversation that only quotes the same text shares less than this part of the shorter one.
constexpr int32_t kRelatedShare = 4;

uint64_t seed_hash(std::span<const Token> tokens, int32_t first) {
  uint64_t hash = 0;
  for (const Token token : tokens.subspan(first, kSeedTokens)) hash = hash * 0x100000001b3ULL + token;
  return hash;
}

// Of matches in the earlier context's order, those in the prompt's order too that cover the most.
std::vector<Hit> heaviest_chain(const std::vector<Hit>& matches) {
  if (matches.empty()) return {};
  std::vector<int32_t> covered(matches.size());
  std::vector<int64_t> before(matches.size(), -1);
  for (int64_t last = 0; last < std::ssize(matches); ++last) {
    const Hit& match = matches[last];
    covered[last] = match.length;
    for (int64_t other = 0; other < last; ++other) {
      const int32_t added = match.end() - std::max(match.first, matches[other].end());
      if (added <= 0 || covered[other] + added <= covered[last]) continue;
      covered[last] = covered[other] + added;
      before[last] = other;
    }
  }
  std::vector<Hit> chain;
  for (int64_t link = std::ranges::max_element(covered) - covered.begin(); link >= 0; link = before[link]) {
    const Hit& match = matches[link];
    chain.push_back(match.between(before[link] < 0 ? 0 : matches[before[link]].end(), match.end()));
  }
  std::ranges::reverse(chain);
  return chain;
}

}  // namespace

void Aligner::index_prompt() {
  for (int32_t first = 0; first + kSeedTokens <= std::ssize(prompt_); ++first)
    seeds_.emplace_back(seed_hash(prompt_, first), first);
  std::ranges::sort(seeds_);
}

// The hash only suggests places. Each is extended both ways by comparing tokens, and the longest is taken.
std::vector<Hit> Aligner::matches(ContextId id, std::span<const Token> earlier, int32_t prefix) const {
  std::vector<Hit> found;
  Hit last{0, prefix, id, 0};
  for (int32_t source = prefix; source + kSeedTokens <= std::ssize(earlier);) {
    const uint64_t hash = seed_hash(earlier, source);
    const int64_t middle = std::ranges::lower_bound(seeds_, std::pair(hash, last.end())) - seeds_.begin();
    Hit best;
    for (int64_t step = 0; step < 2 * kNearestPlaces; ++step) {
      const int64_t place = step < kNearestPlaces ? middle + step : middle + kNearestPlaces - 1 - step;
      if (place < 0 || place >= std::ssize(seeds_)) continue;
      const auto [its_hash, position] = seeds_[place];
      if (its_hash != hash || position < prefix) continue;
      const int32_t room = std::min(position - prefix, source - last.source - last.length);
      int32_t back = 0;
      while (back < room && prompt_[position - back - 1] == earlier[source - back - 1]) ++back;
      const int32_t length = back + common_prefix(prompt_.subspan(position), earlier.subspan(source));
      if (length > best.length) best = {position - back, length, id, source - back};
    }
    source += kSeedTokens;
    if (best.length < kSeedTokens) continue;
    last = found.emplace_back(best);
    source = std::max(source, last.source + last.length);
  }
  return found;
}

std::vector<Hit> Aligner::align(ContextId id, std::span<const Token> earlier) {
  const int32_t prefix = common_prefix(prompt_, earlier);
  const auto rest = static_cast<int32_t>(std::min(prompt_.size(), earlier.size())) - prefix;
  std::vector<Hit> alignment;
  if (rest >= kSeedTokens) {
    if (seeds_.empty()) index_prompt();
    std::vector<Hit> found = matches(id, earlier, prefix);
    if (found.size() > kMostMatches) {
      std::ranges::stable_sort(found, std::greater(), &Hit::length);
      found.resize(kMostMatches);
      std::ranges::sort(found, {}, &Hit::source);
    }
    alignment = heaviest_chain(found);
    if (total_length(alignment) < rest / kRelatedShare) alignment.clear();
  }
  if (prefix > 0) alignment.insert(alignment.begin(), {0, prefix, id, 0});
  return alignment;
}

std::vector<Hit> trim(std::span<const Hit> alignment, const SpliceMargins& margins, int32_t known,
                      int32_t length) {
  std::vector<Hit> kept;
  for (const Hit& hit : alignment) {
    const Hit part = hit.is_prefix()
                         ? hit.between(known, length)
                         : hit.between(std::max({known, margins.kept_prefix, hit.first + margins.seam}),
                                       length - margins.tail);
    if (part.length >= (hit.is_prefix() ? 1 : kSeedTokens)) kept.push_back(part);
  }
  return kept;
}

}  // namespace hysparse
