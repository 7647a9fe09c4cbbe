#include "cache/context_index.h"

#include <algorithm>
#include <functional>

#include "base/integers.h"
#include "cache/alignment.h"

namespace hysparse {
namespace {

// Every hit of this many entries holds an anchor. Shorter ones may be missed, and save almost nothing.
constexpr int32_t kAnchorSpacing = 32;

// Calls visit(position, hash of the salt and of the tokens from `reach` before it), by a rolling hash.
template <typename Visit>
void for_each_entry(const std::string& salt, std::span<const Token> tokens, int32_t reach, Visit visit) {
  constexpr uint64_t kBase = 0x100000001b3ULL;
  const uint64_t seed = std::hash<std::string>()(salt);
  uint64_t oldest_factor = 1;
  uint64_t hash = 0;
  for (int32_t position = 0; position < std::ssize(tokens); ++position) {
    hash = hash * kBase + random_bits(seed, tokens[position]);
    if (position < reach) {
      oldest_factor *= kBase;
      continue;
    }
    visit(position, hash);
    hash -= oldest_factor * random_bits(seed, tokens[position - reach]);
  }
}

}  // namespace

void ContextIndex::insert(ContextId id, const std::string& salt, std::span<const Token> tokens) {
  contexts_[id] = {salt, {tokens.begin(), tokens.end()}, static_cast<int32_t>(tokens.size())};
  if (!reach_) return;
  for_each_entry(salt, tokens, *reach_, [&](int32_t position, uint64_t hash) {
    if (position % kAnchorSpacing == 0) anchors_[hash] = {id, position};
  });
}

void ContextIndex::erase(ContextId id) {
  const auto node = contexts_.extract(id);
  if (node.empty() || !reach_) return;
  for_each_entry(node.mapped().salt, node.mapped().tokens, *reach_, [&](int32_t position, uint64_t hash) {
    if (position % kAnchorSpacing != 0) return;
    const auto anchor = anchors_.find(hash);
    if (anchor != anchors_.end() && anchor->second.context == id) anchors_.erase(anchor);
  });
}

std::vector<Hit> ContextIndex::prefixes(const std::string& salt, std::span<const Token> tokens) const {
  std::vector<Hit> found;
  for (const auto& [id, context] : contexts_) {
    const int32_t length = context.salt == salt ? common_prefix(context.tokens, tokens) : 0;
    if (length > 0) found.push_back({0, length, id, 0});
  }
  return found;
}

std::vector<Hit> ContextIndex::find(const std::string& salt, std::span<const Token> tokens) const {
  std::vector<Hit> found;
  int32_t covered = 0;
  for (const Hit& prefix : prefixes(salt, tokens)) {
    const Hit part = prefix.between(0, exact(prefix.context));
    if (part.length < std::max(covered, 1)) continue;
    found = {part};
    covered = part.length;
  }
  if (!reach_ || anchors_.empty()) return found;
  for_each_entry(salt, tokens, *reach_, [&](int32_t position, uint64_t hash) {
    const auto anchor = position < covered ? anchors_.end() : anchors_.find(hash);
    if (anchor == anchors_.end()) return;
    if (const auto hit = hit_around(anchor->second, salt, tokens, position, covered)) {
      covered = found.emplace_back(*hit).end();
    }
  });
  return found;
}

std::vector<Hit> ContextIndex::closest(const std::string& salt, std::span<const Token> tokens,
                                       int32_t to_beat) const {
  Aligner aligner(tokens);
  std::vector<Hit> best;
  // The newest first: it wins a tie, and mostly leaves the others no chance.
  for (auto entry = contexts_.rbegin(); entry != contexts_.rend(); ++entry) {
    const auto& [id, context] = *entry;
    if (context.salt != salt || std::min(std::ssize(context.tokens), std::ssize(tokens)) <= to_beat) continue;
    std::vector<Hit> alignment = aligner.align(id, context.tokens);
    if (total_length(alignment) <= to_beat) continue;
    best = std::move(alignment);
    to_beat = total_length(best);
  }
  return best;
}

// The hash only suggests a place. What is reused rests on the comparison of tokens here.
std::optional<Hit> ContextIndex::hit_around(const Anchor& anchor, const std::string& salt,
                                            std::span<const Token> tokens, int32_t position,
                                            int32_t covered) const {
  const Context& context = contexts_.at(anchor.context);
  const int32_t reach = reach_.value_or(0);
  const int32_t shift = anchor.position - position;
  const int32_t lowest = std::max({0, -shift, covered - reach});
  int32_t equal_from = position + 1;
  while (equal_from > lowest && tokens[equal_from - 1] == context.tokens[equal_from - 1 + shift])
    --equal_from;
  const int32_t first = equal_from + reach;
  if (first > position || context.salt != salt) return std::nullopt;
  const int32_t end =
      position + common_prefix(tokens.subspan(position), std::span(context.tokens).subspan(anchor.position));
  return Hit{first, end - first, anchor.context, first + shift};
}

}  // namespace hysparse
