// Lists of blocks that rows or heads share: choosing them, and reading them.
#include <algorithm>
#include <numeric>
#include <set>

#include "base/fail.h"
#include "support/attention_rig.h"

namespace hysparse::test {
namespace {

struct PooledCase {
  HeadShape shape;
  std::vector<Tail> tails;
  Pooling pooling;
  SelectionPlan plan;
  bool fp8 = false;
};

class PooledTest : public OperationTest {
 protected:
  void expect_same_choice(const PooledCase& test) {
    SCOPED_TRACE(
        concat(test.shape.heads, " heads of ", test.shape.key_dim, ", ", test.pooling.rows, " rows"));
    const int capacity = pooled_capacity(test.plan, test.pooling.rows);
    const auto [actual, expected] = both([&](Rig& rig) {
      AttentionRig made(rig, test.shape, test.tails, test.fp8);
      if (test.fp8) made.move_into_head_pages(rig);
      const int rows = made.op.queries.rows;
      const int64_t lists = int64_t{rows / test.pooling.rows} * test.shape.kv_heads;
      const SelectionView view{rig.put(std::vector<int32_t>(lists * capacity, -1)),
                               rig.put(std::vector<int32_t>(lists)), capacity, test.pooling.rows};
      rig->attend_select({made.op, test.plan, rows, view, {}, test.pooling});
      return std::tuple{rig.get(view.counts, lists), rig.get(view.slots, lists * capacity),
                        rig.get(made.op.output)};
    });
    const auto& [counts, slots, output] = expected;
    ASSERT_EQ(std::get<0>(actual), counts);
    expect_close(std::get<2>(actual), output, tolerance(16));
    int64_t shared = 0;
    for (size_t list = 0; list < counts.size(); ++list) {
      const auto wanted = std::span(slots).subspan(list * capacity, counts[list]);
      const auto got = std::span(std::get<1>(actual)).subspan(list * capacity, counts[list]);
      const int own = std::min(counts[list], test.plan.recent);
      EXPECT_TRUE(std::ranges::equal(got.last(own), wanted.last(own)) && got.front() == wanted.front());
      const std::set<int32_t> known(wanted.begin(), wanted.end());
      shared += std::ranges::count_if(got, [&](int32_t slot) { return known.contains(slot); });
    }
    // Near ties may go either way.
    EXPECT_GT(shared, 0.96 * std::reduce(counts.begin(), counts.end()));
  }

  // The rows of the one sequence form tiles, each with a random list.
  void expect_same_tiles(HeadShape shape, Tail tail, int tile, bool fp8) {
    SCOPED_TRACE(concat(shape.heads, " heads of ", shape.key_dim, ", tiles of ", tile, fp8 ? ", FP8" : ""));
    expect_agreement(16, [&](Rig& rig) {
      AttentionRig made(rig, shape, {tail}, fp8);
      if (fp8) made.move_into_head_pages(rig);
      std::vector<int32_t> slots;
      std::vector<int32_t> counts;
      for (int list = 0; list < tail.rows / tile * shape.kv_heads; ++list) {
        const int first = tail.length - tail.rows + list / shape.kv_heads * tile;
        for (int position = 0; position < first + tile; ++position) {
          if (position >= first || rig.random()() % (2 + list % 7) == 0)
            slots.push_back(made.slots[0][position]);
        }
        counts.push_back(static_cast<int32_t>(slots.size()) - list * tail.length);
        slots.resize(int64_t{list + 1} * tail.length, -1);
      }
      made.op.selection = {rig.put(slots), rig.put(counts), tail.length, tile};
      rig->attend(made.op);
      return rig.get(made.op.output);
    });
  }
};

HYSPARSE_SUITE_ON(Pooled, PooledTest, tuned_targets());
HYSPARSE_SUITE_ON(GpuPooled, PooledTest, gpu_targets());

TEST_P(Pooled, ChoosesTheBlocksThatItsRowsOrHeadsWeighMost) {
  for (const HeadShape shape : {HeadShape{6, 2, 64, 64}, {3, 3, 10, 7}}) {
    expect_same_choice({shape, {{900, 12}, {70, 4}}, {4}, {256, 1, 40}});
    expect_same_choice({shape, {{1, 1}, {1201, 1}, {500, 3}}, {1, true}, {200, 1, 9}, shape.key_dim == 64});
  }
}

TEST_P(Pooled, RowsOfATileShareAListAndSeeNoLaterRow) {
  expect_same_tiles({6, 2, 64, 64}, {300, 128}, 64, false);
  expect_same_tiles({3, 3, 10, 7}, {200, 64}, 64, false);
  expect_same_tiles({4, 1, 32, 32}, {400, 3}, 1, true);
}

TEST_P(GpuPooled, EveryKernelChoosesAndReads) {
  for (const HeadShape shape :
       {HeadShape{8, 2, 128, 128}, {7, 1, 128, 128}, {2, 2, 64, 64}, {4, 1, 256, 256}, {2, 1, 512, 512}}) {
    for (const bool fp8 : {false, true}) {
      expect_same_choice({shape, {{1800, 40}}, {4}, {640, 1, 128}, fp8});
      expect_same_choice({shape, {{9000, 1}, {700, 1}}, {1, true}, {2048, 1, 128}, fp8});
      expect_same_tiles(shape, {700, 128}, 64, fp8);
    }
  }
  // More blocks, and more of them taken, than shared memory holds.
  expect_same_choice({{2, 1, 64, 64}, {{300000, 4}}, {4}, {40000, 1, 128}});
}

}  // namespace
}  // namespace hysparse::test
