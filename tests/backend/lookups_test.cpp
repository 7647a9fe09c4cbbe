// Residual blocks, gates of looked-up rows, the n-gram memory's convolution, and squared attention.
#include <algorithm>

#include "base/fail.h"
#include "support/attention_rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_OPERATION_SUITE(LookupOperations);

TEST_P(LookupOperations, MixBlocks) {
  for (const int hidden : {45, 2048}) {
    for (const int count : {1, 2, 10}) {
      for (int variant = 0; variant < 3; ++variant) {
        SCOPED_TRACE(concat(count, "x", hidden, " variant ", variant));
        expect_agreement(2, [&](Rig& rig) {
          const MixBlocks op{.blocks = rig.input(5, 10 * hidden, 2, DType::f32),
                             .count = count,
                             .update = variant > 0 ? rig.input(5, hidden) : Rows(),
                             .target = count / 2,
                             .opens = variant == 2,
                             .query = rig.put(rig.normal(hidden, 0.05F)),
                             .epsilon = 0.1F,
                             .output = rig.output(5, hidden)};
          rig->mix_blocks(op);
          return join({rig.get(op.output), rig.get(op.blocks)});
        });
      }
    }
  }
}

TEST_P(LookupOperations, AddUpdate) {
  for (const int cols : {45, 1536}) {
    for (int variant = 0; variant < 3; ++variant) {
      expect_agreement(2, [&](Rig& rig) {
        const AddUpdate op{.sums = rig.input(6, cols, 2, DType::f32),
                           .update = variant > 0 ? rig.input(6, cols, 3) : Rows(),
                           .update_norm = rig.put(rig.normal(cols, 0.2F, 1)),
                           .epsilon = 0.5F,
                           .scale = variant == 2 ? rig.put(Floats{0.3F}) : nullptr,
                           .copy = variant < 2 ? rig.output(6, cols) : Rows(),
                           .opens = variant == 1 && cols < 100};
        rig->add_update(op);
        return join({rig.get(op.sums), op.copy ? rig.get(op.copy) : Floats()});
      });
    }
  }
}

TEST_P(LookupOperations, GateRows) {
  for (const Activation activation : {Activation::silu, Activation::gelu_tanh, Activation::relu_squared}) {
    expect_agreement(1, [&](Rig& rig) {
      const Rows gates = rig.input(7, 301, 2);
      rig->gate_rows({gates, rig.input(7, 301, 1, DType::f32), activation, gates});
      return rig.get(gates);
    });
  }
}

TEST_P(LookupOperations, GateByMatch) {
  for (const int cols : {45, 2048}) {
    expect_agreement(2, [&](Rig& rig) {
      const GateByMatch op{rig.input(9, cols, 2), rig.input(9, cols, 0.5F), rig.input(9, cols), 0.1F};
      rig->gate_by_match(op);
      return rig.get(op.values);
    });
  }
}

TEST_P(LookupOperations, Convolve) {
  for (const bool fp8 : {false, true}) {
    expect_agreement(2, [&](Rig& rig) {
      AttentionRig made(rig, {1, 1, 300, 300}, {{14, 14}, {90, 3}, {4, 1}, {50, 12}}, fp8, 10);
      // The last window is cut off.
      made.spans.back().window_start += 8;
      made.spans.back().window_slots += 8;
      made.op.spans.data = rig.put(made.spans);
      rig->convolve(
          {made.op.spans, made.op.cache, rig.put(rig.normal(int64_t{300} * 4)), 4, 3, made.op.output});
      return rig.get(made.op.output);
    });
  }
}

// One row, so that this seed has no near tie at the selection's border.
TEST_P(LookupOperations, SquaredAttentionRanksPlainScores) {
  for (const HeadShape shape : {HeadShape{16, 2, 128, 128}, {2, 1, 64, 64}, {3, 1, 10, 7}}) {
    SCOPED_TRACE(concat("head size ", shape.key_dim));
    const auto [actual, expected] = both([&](Rig& rig) {
      AttentionRig made(rig, shape, {{2500, 1}, {70, 70}}, false);
      made.op.squared = true;
      made.op.sinks = rig.put(Floats(shape.heads, 2));
      const SelectionPlan plan{12, 1, 4};
      std::vector<int32_t> slots(int64_t{shape.kv_heads} * plan.capacity());
      const SelectionView view{rig.put(slots), rig.put(std::vector<int32_t>(shape.kv_heads)),
                               plan.capacity()};
      rig->attend_select({made.op, plan, 1, view});
      slots = rig.get(view.slots, std::ssize(slots));
      std::ranges::sort(slots);
      return std::pair{rig.get(made.op.output), slots};
    });
    expect_close(actual.first, expected.first, tolerance(16));
    EXPECT_EQ(actual.second, expected.second);
  }
}

}  // namespace
}  // namespace hysparse::test
