#include "cache/alignment.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "support/models.h"

namespace hysparse::test {
namespace {

using Tokens = std::vector<Token>;

Tokens joined(const std::vector<Tokens>& messages) {
  Tokens all;
  for (const Tokens& message : messages) all.insert(all.end(), message.begin(), message.end());
  return all;
}

// Returns the tokens that it covers.
int32_t expect_valid_alignment(const Tokens& earlier, const Tokens& prompt) {
  const std::vector<Hit> alignment = Aligner(prompt).align(1, earlier);
  Hit last;
  for (const Hit& hit : alignment) {
    EXPECT_GT(hit.length, 0);
    EXPECT_GE(hit.first, last.end());
    EXPECT_GE(hit.source, last.source + last.length);
    EXPECT_TRUE(std::ranges::equal(std::span(prompt).subspan(hit.first, hit.length),
                                   std::span(earlier).subspan(hit.source, hit.length)));
    last = hit;
  }
  return total_length(alignment);
}

TEST(Alignment, KeepsEverySurvivingMessageThroughManyEdits) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<Tokens> earlier;
    std::vector<Tokens> edited;
    int32_t surviving = 0;
    const Tokens reminder = random_tokens(random, 35);
    for (int index = 0; index < 30; ++index) {
      if (index == 3) earlier.push_back(reminder);
      const Tokens& message = earlier.emplace_back(random_tokens(random, between(random, 40, 200)));
      const int fate = between(random, 0, 9);
      if (fate <= 1) edited.push_back(random_tokens(random, between(random, 1, 60)));
      if (fate == 0 || fate == 2) continue;
      surviving += static_cast<int32_t>(edited.emplace_back(message).size());
    }
    edited.push_back(reminder);
    EXPECT_GE(expect_valid_alignment(joined(earlier), joined(edited)), surviving);
  }
}

TEST(Alignment, FollowsARepetitiveLog) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Tokens log = joined(std::vector(300, random_tokens(random, between(random, 1, 20))));
    const Tokens end = random_tokens(random, 100);
    const Tokens earlier = joined({random_tokens(random, 50), log, end, log});
    const Tokens prompt = joined({random_tokens(random, 9), log, end, log});
    EXPECT_GE(expect_valid_alignment(earlier, prompt), std::ssize(prompt) - 9);
  }
}

TEST(Alignment, HoldsForShuffledLines) {
  std::mt19937 random(1);
  std::vector<Tokens> lines(3000);
  for (Tokens& line : lines) line = random_tokens(random, 40);
  const Tokens earlier = joined(lines);
  for (size_t index = 0; index < lines.size(); index += 10) std::swap(lines[index], lines[random() % 3000]);
  EXPECT_GT(expect_valid_alignment(earlier, joined(lines)), std::ssize(earlier) * 2 / 3);
}

TEST(Alignment, TakesOnlyThePrefixOfAnotherConversation) {
  std::mt19937 random(1);
  const Tokens system = random_tokens(random, 300);
  const Tokens file = random_tokens(random, 100);
  EXPECT_EQ(
      expect_valid_alignment(joined({system, Tokens(500, 1), file}), joined({system, Tokens(600, 2), file})),
      300);
}

TEST(Alignment, MarginsSpareThePrefix) {
  const std::vector<Hit> alignment{{0, 50, 1, 0}, {60, 20, 1, 90}, {90, 110, 1, 150}};
  const std::vector<Hit> kept = trim(alignment, {.seam = 8, .tail = 30}, 20, 200);
  ASSERT_EQ(kept.size(), 2);
  EXPECT_EQ(std::tuple(kept[0].first, kept[0].end(), kept[0].source), std::tuple(20, 50, 20));
  EXPECT_EQ(std::tuple(kept[1].first, kept[1].end(), kept[1].source), std::tuple(98, 170, 158));
}

}  // namespace
}  // namespace hysparse::test
