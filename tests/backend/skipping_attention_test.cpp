// What skipping policies ask of attention.
#include <algorithm>
#include <array>
#include <numeric>

#include "base/fail.h"
#include "support/attention_rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_OPERATION_SUITE(SkippingAttention);

constexpr std::array kGroupedShapes{HeadShape{6, 2, 64, 64}, HeadShape{8, 2, 128, 128},
                                    HeadShape{3, 3, 10, 7}};
constexpr int kOutputRoundings = 16;

// Calls check(shape, tails) for prompts and for decoding.
template <typename Check>
void for_grouped_cases(Check check) {
  for (const HeadShape& shape : kGroupedShapes) {
    for (const auto& tails : {std::vector<Tail>{{1, 1}, {40, 40}, {420, 37}}, {{1701, 1}, {64, 1}}}) {
      SCOPED_TRACE(concat(shape.heads, " heads of ", shape.key_dim, ", ", tails.size(), " sequences"));
      check(shape, tails);
    }
  }
}

TEST_P(SkippingAttention, Entropies) {
  for_grouped_cases([&](const HeadShape& shape, const std::vector<Tail>& tails) {
    for (const int window : {0, 20}) {
      expect_agreement(kOutputRoundings, [&](Rig& rig) {
        AttentionRig made(rig, shape, tails, false, window);
        made.op.entropies = rig.output(made.op.queries.rows, shape.heads, DType::f32);
        if (window > 0) made.op.sinks = rig.put(rig.normal(shape.heads, 2));
        rig->attend(made.op);
        return join({rig.get(made.op.output), rig.get(made.op.entropies)});
      });
    }
  });
}

TEST_P(SkippingAttention, FrozenHeads) {
  for_grouped_cases([&](const HeadShape& shape, const std::vector<Tail>& tails) {
    for (const FrozenReads frozen : {FrozenReads{1, 4, 16}, {1, 4, 17}, {1, 70, 130}, {1, 0, 1}}) {
      expect_agreement(kOutputRoundings, [&](Rig& rig) {
        AttentionRig made(rig, shape, tails, frozen.first == 70);
        if (frozen.recent != 17) made.move_into_head_pages(rig);
        uint64_t heads = 1;
        for (Span& span : made.spans) span.frozen_heads = rig.put(std::vector<uint64_t>{0, heads++});
        made.op.spans.data = rig.put(made.spans);
        made.op.frozen = frozen;
        rig->attend(made.op);
        return rig.get(made.op.output);
      });
    }
  });
}

TEST_P(SkippingAttention, RowsWithGaps) {
  for (const HeadShape& shape : kGroupedShapes) {
    for (const int window : {0, 20}) {
      SCOPED_TRACE(concat(shape.heads, " heads of ", shape.key_dim, ", window ", window));
      expect_agreement(kOutputRoundings, [&](Rig& rig) {
        AttentionRig made(rig, shape, {{9, 1}, {300, 290}, {90, 90}}, false, window);
        std::vector<int32_t> positions;
        for (Span& span : made.spans) {
          const auto first_row = static_cast<int32_t>(positions.size());
          for (int row = 0; row < span.rows; ++row) {
            if (row == 0 || rig.random()() % 5 == 0) positions.push_back(span.first_position + row);
          }
          span.first_row = first_row;
          span.rows = static_cast<int32_t>(positions.size()) - first_row;
        }
        made.op.queries.rows = made.op.output.rows = static_cast<int>(positions.size());
        made.op.spans.data = rig.put(made.spans);
        made.op.spans.positions = rig.put(positions);
        rig->attend(made.op);
        return rig.get(made.op.output);
      });
    }
  }
}

TEST_P(SkippingAttention, ReadsAnotherHeadsSelection) {
  constexpr int kListed = 40;
  for (const HeadShape& shape : kGroupedShapes) {
    expect_agreement(kOutputRoundings, [&](Rig& rig) {
      AttentionRig made(rig, shape, {{200, 5}}, false);
      std::vector<int32_t> slots;
      std::vector<int32_t> counts;
      for (int list = 0; list < 5 * shape.kv_heads; ++list) {
        std::shuffle(made.slots[0].begin(), made.slots[0].end(), rig.random());
        slots.insert(slots.end(), made.slots[0].begin(), made.slots[0].begin() + kListed);
        counts.push_back(kListed - list);
      }
      made.op.selection = {rig.put(slots), rig.put(counts), kListed};
      made.move_into_head_pages(rig);
      made.op.selection_heads = rig.put(std::vector<int32_t>{1, 0, 1});
      rig->attend(made.op);
      return rig.get(made.op.output);
    });
  }
}

TEST_P(SkippingAttention, SelectsWithinABudget) {
  for_grouped_cases([&](const HeadShape& shape, const std::vector<Tail>& tails) {
    for (const float entropy_weight : {0.0F, 0.8F}) {
      const auto [actual, expected] = both([&](Rig& rig) {
        AttentionRig made(rig, shape, tails, false);
        if (entropy_weight == 0) made.move_into_head_pages(rig);
        const int rows = made.op.queries.rows;
        const SelectionPlan plan{48, 1, 8};
        const int64_t lists = int64_t{rows} * shape.kv_heads;
        const SelectionView view{rig.put(std::vector<int32_t>(lists * plan.capacity())),
                                 rig.put(std::vector<int32_t>(lists)), plan.capacity()};
        Floats wanted(rows);
        std::iota(wanted.rbegin(), wanted.rend(), rows > 2 ? 0.0F : 20.0F);
        if (entropy_weight != 0) made.op.entropies = rig.output(rows, shape.heads, DType::f32);
        rig->attend_select({made.op, plan, rows, view, {rig.put(wanted), 6, entropy_weight, 4}});
        return std::pair{rig.get(view.counts, lists), rig.get(view.slots, lists * plan.capacity())};
      });
      int64_t shared = 0;
      for (size_t list = 0; list < expected.first.size(); ++list) {
        ASSERT_NEAR(actual.first[list], expected.first[list], entropy_weight != 0 ? 1 : 0);
        const auto wanted = std::span(expected.second).subspan(list * 56, expected.first[list]);
        for (const int32_t slot : std::span(actual.second).subspan(list * 56, actual.first[list]))
          shared += std::count(wanted.begin(), wanted.end(), slot);
      }
      // Near ties may go either way.
      EXPECT_GT(shared, 0.97 * std::reduce(expected.first.begin(), expected.first.end()));
    }
  });
}

}  // namespace
}  // namespace hysparse::test
