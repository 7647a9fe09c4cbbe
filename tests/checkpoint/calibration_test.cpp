// The parts of calibration that need no model.
#include <gtest/gtest.h>

#include <fstream>
#include <numeric>

#include "compress/calibration/anchors.h"
#include "compress/calibration/journal.h"
#include "compress/calibration/quiz.h"
#include "compress/calibration/timing.h"
#include "support/models.h"

namespace hysparse::calibration {
namespace {

Timing timing_of(std::vector<Pair> pairs) {
  size_t next = 0;
  return time_pairs(2, 5, [&] { return pairs.at(next++); });
}

TEST(CalibrationTiming, IsNotFooledByLoadOrABurstAndSaysWhenItCannotTell) {
  const Timing loaded = timing_of({{2.7, 3}, {0.9, 1}});
  EXPECT_NEAR(loaded.ratio, 0.9, 1e-9);
  EXPECT_EQ(loaded.full_seconds, 1);
  const Timing burst = timing_of({{3, 1}, {0.9, 1}, {0.9, 1}});
  EXPECT_EQ(burst.ratio, 0.9);
  EXPECT_LT(burst.noise, kMostTimingNoise);
  EXPECT_GT(timing_of({{3, 1}, {0.9, 1}, {1.4, 1}, {1, 2}, {2, 1}}).noise, kMostTimingNoise);
}

TEST(CalibrationAnchors, ThoseWhereAttentionChangesRankFirst) {
  std::vector<int> layers(20);
  std::iota(layers.begin(), layers.end(), 0);
  // A layer is served badly by an anchor of an earlier segment.
  const auto segment = [](int layer) { return (layer >= 3 ? 1 : 0) + (layer >= 11 ? 1 : 0); };
  int measured = 0;
  int drops = 0;
  const auto cost = [&](const std::vector<int>& anchors) {
    ++measured;
    double sum = 0;
    for (const int layer : layers)
      sum += segment(layer) - segment(*std::prev(std::ranges::upper_bound(anchors, layer)));
    return sum;
  };
  const std::vector<int> ranked = rank_anchors(layers, cost, [&](const std::vector<int>&) { ++drops; });
  EXPECT_TRUE(std::is_permutation(ranked.begin(), ranked.end(), layers.begin()));
  EXPECT_EQ(std::vector(ranked.begin(), ranked.begin() + 3), (std::vector{0, 11, 3}));
  EXPECT_EQ(drops, 19);
  EXPECT_LT(measured, 60);
}

TEST(CalibrationJournal, RepeatsOnlyWhatWasCutShortOrHasOtherCircumstances) {
  const test::ScratchFolder folder;
  const std::filesystem::path path = folder.path() / "progress";
  const auto run = [&](const char* circumstances) {
    Journal journal(path, circumstances);
    for (const double value : {0.1, 1.0 / 3})
      EXPECT_EQ(journal.recall(std::to_string(value), 2,
                               [&] {
                                 return std::vector{1.0, value};
                               })
                    .back(),
                value);
    return journal.measured();
  };
  EXPECT_EQ(run("a"), 2);
  EXPECT_EQ(run("a"), 0);
  std::filesystem::resize_file(path, file_size(path) - 6);
  EXPECT_EQ(run("a"), 1);
  EXPECT_EQ(run("a"), 0);
  EXPECT_EQ(run("b"), 2);
}

TEST(CalibrationQuizzes, EveryFactAskedForStandsInThePrompt) {
  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    const Passage passage{
        test::random_tokens(random, test::between(random, kShortestPassage, round * 90 + 64))};
    std::vector<Fact> facts;
    for (Token id = 100; id < 100 + round % 12; ++id)
      facts.push_back({std::vector(1 + id % 5, id), {id + 50, id}});
    const Quiz quiz = make_quizzes({&passage, 1}, facts).front();
    EXPECT_EQ(quiz.tokens.size(), passage.tokens.size());
    EXPECT_FALSE(quiz.answers.empty());
    EXPECT_TRUE(
        std::equal(&quiz.tokens[quiz.context], &quiz.tokens[quiz.text_end], &passage.tokens[quiz.context]));
    int32_t cue = quiz.text_end;
    for (const Quiz::Answer answer : quiz.answers) {
      EXPECT_FALSE(
          std::ranges::search(quiz.prompt(), std::span(quiz.tokens).subspan(cue, answer.end - cue)).empty());
      EXPECT_TRUE(quiz.recalls(answer.first - 1) && !quiz.recalls(answer.end - 1));
      cue = answer.end;
    }
  }
}

}  // namespace
}  // namespace hysparse::calibration
