// Finds the positions of a prompt whose cache entries equal those of a known context.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "cache/hit.h"

namespace hysparse {

class ContextIndex {
 public:
  // `reach` is the plan's entry_reach. Without one, only prefixes match.
  explicit ContextIndex(std::optional<int32_t> reach) : reach_(reach) {}

  void insert(ContextId id, const std::string& salt, std::span<const Token> tokens);
  void erase(ContextId id);
  std::span<const Token> tokens(ContextId id) const { return contexts_.at(id).tokens; }
  // How many of its first entries are exact: all, unless it was spliced, which needs there to be no `reach`.
  int32_t exact(ContextId id) const { return contexts_.at(id).exact; }
  void set_exact(ContextId id, int32_t exact) { contexts_.at(id).exact = exact; }

  // The prefix that each context of this salt shares with the tokens, if any.
  std::vector<Hit> prefixes(const std::string& salt, std::span<const Token> tokens) const;

  // The hits whose entries are exactly right for the tokens: in order, and disjoint.
  std::vector<Hit> find(const std::string& salt, std::span<const Token> tokens) const;

  // The alignment with the context that shares the most with the tokens, if that is more than `to_beat`.
  std::vector<Hit> closest(const std::string& salt, std::span<const Token> tokens, int32_t to_beat = 0) const;

 private:
  struct Context {
    std::string salt;
    std::vector<Token> tokens;
    int32_t exact = 0;
  };
  struct Anchor {
    ContextId context = 0;
    int32_t position = 0;
  };

  std::optional<Hit> hit_around(const Anchor& anchor, const std::string& salt, std::span<const Token> tokens,
                                int32_t position, int32_t covered) const;

  std::optional<int32_t> reach_;
  std::map<ContextId, Context> contexts_;
  // By the hash of the tokens that decide an entry. Equal tokens make equal entries, so one place is enough.
  std::unordered_map<uint64_t, Anchor> anchors_;
};

}  // namespace hysparse
