#include <algorithm>

#include "base/fail.h"
#include "support/attention_rig.h"

namespace hysparse::test {
namespace {

TEST(Nvfp4, RoundsToTheNearestEvenStepOfABlocksScale) {
  Floats values{12, -0.5F, 1.5F, 2.4F, 5, -7, 10, 10.1F};
  values.resize(kNvfp4Block);
  round_to_nvfp4(values);
  values.resize(8);
  EXPECT_EQ(values, (Floats{12, 0, 2, 2, 4, -8, 8, 12}));
}

struct IndexCase {
  HeadShape shape;
  IndexPlan plan;
  std::vector<Tail> tails;
  bool fp8 = false;
  int period = 0;
  int32_t least_bound = 0;
};

struct Indexed {
  Floats entries;
  std::vector<std::vector<int32_t>> lists;  // of a layer that fills the pool, and of one that takes it over
};

Indexed run_index(Rig& rig, const IndexCase& test) {
  const AttentionRig made(rig, test.shape, test.tails, test.fp8, 0, test.period);
  const CacheView& cache = made.op.cache;
  const auto slot_count = static_cast<int>(cache.slots);
  const Rows unrounded = rig.output(slot_count, cache.key_dim, cache.type);
  std::vector<int32_t> slots{kNoSlot};
  for (const auto& own : made.slots) slots.insert(slots.end(), own.begin(), own.end());
  const int rows = made.op.queries.rows;
  const auto integers = [&](int64_t each) { return rig.put(std::vector<int32_t>(rows * each, -1)); };
  const int capacity = test.plan.capacity();
  Index op{test.plan,
           {},
           made.op.spans,
           cache,
           {unrounded.data, nullptr, cache.type, 1, cache.key_dim},
           integers(test.plan.pool_groups),
           {integers(int64_t{cache.heads} * capacity), integers(cache.heads), capacity}};
  op.spans.context_bound = std::max(op.spans.context_bound, test.least_bound);
  rig->round_entries({cache, op.unrounded, static_cast<int>(slots.size()), rig.put(slots)});

  Indexed result{
      join({rig.get(unrounded), rig.get({cache.keys, cache.type, slot_count, cache.heads * cache.key_dim}),
            rig.get({cache.values, cache.type, slot_count, cache.heads * cache.value_dim})})};
  std::erase_if(result.entries, [](float value) { return std::isnan(value); });
  for (const bool fills : {true, false}) {
    op.plan.fills_pool = fills;
    op.queries = rig.input(rows, made.op.queries.cols);
    rig->index(op);
    const std::vector<int32_t> counts = rig.get(op.output.counts, int64_t{rows} * cache.heads);
    for (int64_t list = 0; list < std::ssize(counts); list += cache.heads)
      std::ranges::sort(result.lists.emplace_back(rig.get(op.output.slots + list * capacity, counts[list])));
  }
  return result;
}

class IndexTest : public OperationTest {
 protected:
  // Products of so few bits are exact, so nothing is left to rounding.
  void expect_same_choice(const IndexCase& test) {
    SCOPED_TRACE(concat(test.shape.key_dim, " wide, ", test.plan.tokens, " of ", test.plan.pool_tokens()));
    const auto [actual, expected] = both([&](Rig& rig) { return run_index(rig, test); });
    EXPECT_EQ(actual.entries, expected.entries);
    EXPECT_EQ(actual.lists, expected.lists);
  }
};

HYSPARSE_SUITE_ON(Indexes, IndexTest, tuned_targets());

TEST_P(Indexes, FromTheFirstTokenToBeyondThePool) {
  expect_same_choice({{6, 2, 32, 16}, {2, 8, 2, 3, 4, 6}, {{70, 70}, {201, 1}, {5, 2}}});
  expect_same_choice({{24, 2, 128, 128}, {12, 40, 8, 20, 16, 6}, {{300, 19}, {100, 35}}});
  expect_same_choice({{2, 1, 128, 128}, {2, 40, 8, 20, 16, 6}, {{300, 3}}, true});
}

TEST_P(Indexes, WithAPoolThatHoldsTooFew) {
  expect_same_choice({{1, 1, 16, 16}, {1, 9, 7, 11, 3, 2}, {{90, 90}}});
  expect_same_choice({{1, 1, 16, 16}, {1, 2, 0, 1, 5, 1}, {{40, 40}}});
}

TEST_P(Indexes, PreferTheEarlierOfEqualKeys) {
  expect_same_choice({{4, 1, 128, 128}, {3, 10, 1, 4, 8, 5}, {{200, 20}}, false, 24});
}

HYSPARSE_SUITE_ON(GpuIndexes, IndexTest, gpu_targets());

TEST_P(GpuIndexes, OfTheRealSize) {
  expect_same_choice({{12, 1, 128, 128}, {12, 2048, 8, 128, 16, 1024}, {{40003, 5}, {16386, 4}, {3000, 1}}});
}

// Scratch is sized by the bound, so these take several batches of rows and of spans.
TEST_P(GpuIndexes, InBatches) {
  IndexCase test{{1, 1, 16, 16}, {1, 4, 1, 2, 2, 8}, {{700, 650}}, false, 0, 1 << 22};
  test.tails.resize(6, {60, 3});
  expect_same_choice(test);
}

}  // namespace
}  // namespace hysparse::test
