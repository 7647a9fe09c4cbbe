#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "base/fail.h"
#include "support/attention_rig.h"

namespace hysparse::test {
namespace {

struct SelectionCase {
  HeadShape shape;
  SelectionPlan plan;
  std::vector<Tail> tails;  // the last one does not select
  bool fp8 = false;
  int period = 0;
  int context_bound = 0;  // a loose one makes a back end plan as for a long context
};

// What one row and KV head selected, and the log-probability of every position, worked out here.
struct Choice {
  std::multiset<int> positions;
  std::vector<double> scores;
};

std::vector<double> position_scores(const AttentionRig& made, const HeadShape& shape,
                                    std::span<const int32_t> slots, int64_t row, int kv_head) {
  std::vector<double> scores(slots.size(), -HUGE_VAL);
  const int group = shape.heads / shape.kv_heads;
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    const float* query = &made.queries[(row * shape.heads + head) * shape.key_dim];
    std::vector<double> logits;
    double total = 0;
    for (const int64_t slot : slots) {
      const float* key = &made.keys[(slot * shape.kv_heads + kv_head) * shape.key_dim];
      logits.push_back(std::inner_product(query, query + shape.key_dim, key, 0.0) * made.op.scale);
      total += std::exp(logits.back());
    }
    for (size_t p = 0; p < slots.size(); ++p) scores[p] = std::max(scores[p], logits[p] - std::log(total));
  }
  return scores;
}

std::pair<Floats, std::vector<Choice>> run_selection(Rig& rig, const SelectionCase& test) {
  AttentionRig made(rig, test.shape, test.tails, test.fp8, 0, test.period);
  made.op.spans.context_bound = std::max(made.op.spans.context_bound, test.context_bound);
  const int rows = made.spans.back().first_row;
  const int64_t lists = int64_t{rows} * test.shape.kv_heads;
  const int capacity = test.plan.capacity();
  const SelectionView view{rig.put(std::vector<int32_t>(lists * capacity, -1)),
                           rig.put(std::vector<int32_t>(lists)), capacity};
  rig->attend_select({made.op, test.plan, rows, view});
  const auto slots = rig.get(view.slots, lists * capacity);
  const auto counts = rig.get(view.counts, lists);

  std::vector<Choice> choices;
  for (size_t s = 0; s + 1 < made.spans.size(); ++s) {
    const Span& span = made.spans[s];
    std::map<int32_t, int> position_of;
    for (int p = 0; p < std::ssize(made.slots[s]); ++p) position_of[made.slots[s][p]] = p;
    for (int i = 0; i < span.rows * test.shape.kv_heads; ++i) {
      const int row = i / test.shape.kv_heads;
      Choice choice;
      for (int j = 0; j < counts[choices.size()]; ++j)
        choice.positions.insert(position_of.at(slots.at(choices.size() * capacity + j)));
      const auto visible = std::span(made.slots[s]).first(span.first_position + row + 1);
      choice.scores =
          position_scores(made, test.shape, visible, span.first_row + row, i % test.shape.kv_heads);
      choices.push_back(choice);
    }
  }
  return {rig.get(made.op.output), choices};
}

// Blocks may differ only where their scores are within `margin` of each other, and yet not equal.
void expect_same_choice(const Choice& actual, const Choice& expected, const SelectionPlan& plan,
                        double margin) {
  if (actual.positions == expected.positions) return;
  const int candidates = static_cast<int>(expected.scores.size()) - plan.recent;
  const auto scores_only_in = [&](const Choice& one, const Choice& other) {
    std::map<int, double> blocks;
    for (const int p : one.positions) {
      if (other.positions.count(p) == one.positions.count(p)) continue;
      EXPECT_LT(p, candidates) << "the recent tokens differ";
      double& score = blocks.try_emplace(p / plan.block, -HUGE_VAL).first->second;
      score = std::max(score, expected.scores.at(p));
    }
    std::multiset<double> scores;
    for (const auto& block : blocks) scores.insert(block.second);
    return scores;
  };
  const auto extra = scores_only_in(actual, expected);
  const auto missing = scores_only_in(expected, actual);
  ASSERT_EQ(extra.size(), missing.size());
  EXPECT_LT(*missing.rbegin() - *extra.begin(), margin + (plan.block > 1 ? kBlockTie : 0));
  EXPECT_NE(extra, missing) << "a tie went to the later block";
}

class SelectionTest : public OperationTest {
 protected:
  void expect_same_selections(const std::vector<SelectionCase>& cases) {
    for (const SelectionCase& test : cases) {
      SCOPED_TRACE(concat("case ", &test - cases.data()));
      const auto [actual, expected] = both([&](Rig& rig) { return run_selection(rig, test); });
      expect_close(actual.first, expected.first, tolerance(16));
      for (size_t i = 0; i < expected.second.size(); ++i) {
        SCOPED_TRACE(concat("list ", i));
        expect_same_choice(actual.second[i], expected.second[i], test.plan, tolerance(1));
      }
    }
  }
};

HYSPARSE_SUITE_ON(Selection, SelectionTest, tuned_targets());
HYSPARSE_SUITE_ON(GpuSelection, SelectionTest, gpu_targets());

TEST_P(Selection, AgreesButForNearTies) {
  const std::vector<SelectionCase> cases{
      {{4, 1, 64, 64}, {32, 1, 16}, {{70, 70}, {900, 3}, {40, 5}}},
      {{6, 2, 64, 64}, {28, 4, 3}, {{1, 1}, {333, 21}, {9, 1}}},
      {{2, 2, 192, 128}, {128, 64, 0}, {{700, 5}, {5, 1}}, true},
      {{3, 1, 10, 7}, {21, 7, 5}, {{500, 9}, {5, 2}}},
      {{4, 1, 64, 64}, {16, 1, 128}, {{9001, 1}, {5000, 2}, {70, 1}}, true},
      {{2, 1, 128, 128}, {192, 96, 10}, {{1500, 2}, {5, 1}}},
      {{64, 1, 256, 256}, {8, 1, 128}, {{1100, 1}, {3, 1}}},
      {{4, 1, 64, 64}, {10, 1, 4}, {{3000, 2}, {200, 20}, {5, 1}}, false, 37},
      {{2, 1, 64, 64}, {24, 8, 0}, {{2000, 3}, {5, 1}}, false, 1},
  };
  expect_same_selections(cases);
}

TEST_P(GpuSelection, RanksSegmentsInBlocksOfRows) {
  expect_same_selections({
      {{64, 1, 256, 256}, {4, 1, 8}, {{500, 20}, {5, 1}}, false, 0, 1 << 22},
      {{64, 4, 192, 128}, {128, 64, 0}, {{70, 9}, {450, 17}, {5, 1}}, true, 0, 1 << 22},
      {{4, 1, 64, 64}, {12, 4, 16}, {{700, 150}, {5, 1}}, false, 101, 1 << 20},
      {{96, 1, 128, 128}, {6, 2, 3}, {{600, 2}, {5, 1}}},
      {{130, 1, 64, 64}, {6, 1, 3}, {{600, 2}, {5, 1}}, true},
      {{4, 1, 64, 64}, {0, 1, 9}, {{600, 2}, {5, 1}}},
  });
}

TEST_P(GpuSelection, TakesAThousandTokens) {
  expect_same_selections({
      {{2, 1, 64, 64}, {1024, 1, 128}, {{150001, 1}, {5, 1}}, true},
      {{2, 1, 64, 64}, {1024, 1, 128}, {{70001, 1}, {3000, 2}, {5, 1}}, false, 777},
  });
}

}  // namespace
}  // namespace hysparse::test
