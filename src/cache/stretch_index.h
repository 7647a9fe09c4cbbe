// Finds the positions of a prompt whose cache entries equal those of a known context.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "hysparse/request.h"

namespace hysparse {

using ContextId = uint64_t;

// Positions [first, first + length) of the prompt have the entries of `context` from `source` on.
struct Stretch {
  int32_t first = 0;
  int32_t length = 0;
  ContextId context = 0;
  int32_t source = 0;

  int32_t end() const { return first + length; }
};

int32_t common_prefix(std::span<const Token> a, std::span<const Token> b);

class StretchIndex {
 public:
  // `reach` is the plan's entry_reach. Without one, only prefixes match.
  explicit StretchIndex(std::optional<int32_t> reach) : reach_(reach) {}

  void insert(ContextId id, const std::string& salt, std::span<const Token> tokens);
  void erase(ContextId id);
  std::span<const Token> tokens(ContextId id) const { return contexts_.at(id).tokens; }

  // The prefix that each context of this salt shares with the tokens, if any.
  std::vector<Stretch> prefixes(const std::string& salt, std::span<const Token> tokens) const;

  // In order, and disjoint.
  std::vector<Stretch> find(const std::string& salt, std::span<const Token> tokens) const;

 private:
  struct Context {
    std::string salt;
    std::vector<Token> tokens;
  };
  struct Anchor {
    ContextId context = 0;
    int32_t position = 0;
  };

  std::optional<Stretch> stretch_around(const Anchor& anchor, const std::string& salt,
                                        std::span<const Token> tokens, int32_t position,
                                        int32_t covered) const;

  std::optional<int32_t> reach_;
  std::map<ContextId, Context> contexts_;
  // By the hash of the tokens that decide an entry. Equal tokens make equal entries, so one place is enough.
  std::unordered_map<uint64_t, Anchor> anchors_;
};

}  // namespace hysparse
