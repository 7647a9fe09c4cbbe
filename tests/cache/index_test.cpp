#include <gtest/gtest.h>

#include <algorithm>

#include "cache/context_cache.h"
#include "support/models.h"

namespace hysparse::test {
namespace {

TEST(Extents, SlicesShareAndReturnPages) {
  PagePool pool(4);
  Extents kept;
  {
    const Extents all = pool.take(3);
    kept = all.slice(2 * kPageSlots + 5, 2);
    kept.append(all.slice(kPageSlots - 1, 1));
  }
  EXPECT_EQ(kept.slots(), (std::vector{2 * kPageSlots + 5, 2 * kPageSlots + 6, kPageSlots - 1}));
  EXPECT_EQ(pool.free_pages(), 2);
  EXPECT_EQ(pool.take(1).slots().front(), kPageSlots);
}

TEST(ContextIndex, FindsOnlyEqualEntriesAndEveryLongHit) {
  constexpr int kReach = 7;
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<Token> known = random_tokens(random, 600);
    // Two letters make many false starts.
    for (Token& token : known) token %= seed % 2 == 0 ? 2 : kSmallVocabulary;
    ContextIndex index(kReach);
    index.insert(1, "", known);
    std::vector<Token> prompt;
    std::vector<std::pair<int, int>> copied;
    for (int piece = 0; piece < 5; ++piece) {
      const int first = piece == 0 && seed % 3 == 0 ? 0 : between(random, 0, 500);
      const int length = between(random, 1, 100);
      if (length >= kReach + 32) copied.emplace_back(prompt.size() + kReach, prompt.size() + length);
      prompt.insert(prompt.end(), known.begin() + first, known.begin() + first + length);
    }
    std::vector<bool> found(prompt.size());
    int covered = 0;
    for (const Hit& hit : index.find("", prompt)) {
      ASSERT_GE(hit.first, covered);
      covered = hit.end();
      const int before = hit.first == 0 ? 0 : kReach;
      ASSERT_TRUE(hit.first >= before && hit.source >= before && (hit.first > 0 || hit.source == 0));
      EXPECT_TRUE(std::equal(prompt.begin() + hit.first - before, prompt.begin() + hit.end(),
                             known.begin() + hit.source - before));
      std::fill_n(found.begin() + hit.first, hit.length, true);
    }
    for (const auto& [first, end] : copied) {
      if (seed % 2 == 1) {
        EXPECT_EQ(std::count(found.begin() + first, found.begin() + end, false), 0);
      }
    }
    EXPECT_TRUE(index.find("another tenant", prompt).empty());
    index.erase(1);
    EXPECT_TRUE(index.find("", prompt).empty());
  }
}

TEST(ContextCache, EvictsTheLeastRecentlyUsed) {
  ContextCache cache(3, 0, std::nullopt);
  const auto known_of = [&](Token token) {
    const std::vector<Token> tokens(kPageSlots, token);
    const Placement placement = cache.place("", tokens, kPageSlots).value();
    cache.keep("", tokens, placement.extents, kPageSlots, std::nullopt);
    return placement.reused();
  };
  for (const Token token : {1, 2, 3}) EXPECT_EQ(known_of(token), 0);
  EXPECT_EQ(known_of(1), kPageSlots);
  EXPECT_EQ(known_of(4), 0);
  EXPECT_EQ(known_of(1), kPageSlots);
  EXPECT_EQ(known_of(3), kPageSlots);
  EXPECT_EQ(known_of(2), 0);
  EXPECT_FALSE(cache.take_growing(4));
}

}  // namespace
}  // namespace hysparse::test
