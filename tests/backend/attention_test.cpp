#include <algorithm>
#include <array>
#include <cmath>

#include "base/fail.h"
#include "support/attention_rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_OPERATION_SUITE(Attention);

constexpr std::array kShapes{HeadShape{4, 1, 64, 64},    HeadShape{6, 2, 64, 64},   HeadShape{4, 2, 128, 128},
                             HeadShape{16, 1, 192, 128}, HeadShape{3, 1, 256, 256}, HeadShape{3, 3, 10, 7}};

// Early rows average few values, so they are up to four times the size of a typical output, and so are their
// errors.
constexpr int kRoundings = 16;

void add_sink_and_gate(Rig& rig, Attend& op, const HeadShape& shape, bool element_gates) {
  op.sinks = rig.put(rig.normal(shape.heads, 2));
  op.gates = rig.input(op.output.rows, element_gates ? op.output.cols : shape.heads);
}

TEST_P(Attention, Full) {
  for (const HeadShape& shape : kShapes) {
    for (const auto& tails : {std::vector<Tail>{{1, 1}, {37, 37}, {200, 9}}, {{701, 1}, {64, 1}}}) {
      for (const bool fp8 : {false, true}) {
        SCOPED_TRACE(
            concat(shape.heads, " heads of ", shape.key_dim, ", ", tails.size(), " sequences, fp8 ", fp8));
        expect_agreement(kRoundings, [&](Rig& rig) {
          const AttentionRig made(rig, shape, tails, fp8);
          rig->attend(made.op);
          return rig.get(made.op.output);
        });
      }
    }
  }
}

TEST_P(Attention, Window) {
  for (const HeadShape& shape : kShapes) {
    for (const int window : {1, 3, 128}) {
      SCOPED_TRACE(concat(shape.heads, " heads of ", shape.key_dim, ", window ", window));
      expect_agreement(kRoundings, [&](Rig& rig) {
        AttentionRig made(rig, shape, {{300, 1}, {20, 20}, {170, 45}}, window == 3, window);
        add_sink_and_gate(rig, made.op, shape, window == 3);
        made.op.accumulate = window == 3;
        if (made.op.accumulate) made.op.output = rig.input(made.op.output.rows, made.op.output.cols);
        rig->attend(made.op);
        return rig.get(made.op.output);
      });
    }
  }
}

// Of a window cache, and of a frozen head's recent tokens.
TEST_P(Attention, WindowsThatAreCutOff) {
  for (const HeadShape& shape : kShapes) {
    for (const bool frozen : {false, true}) {
      SCOPED_TRACE(concat(shape.heads, " heads of ", shape.key_dim, ", frozen ", frozen));
      expect_agreement(kRoundings, [&](Rig& rig) {
        AttentionRig made(rig, shape, {{300, 1}, {22, 20}, {400, 190}}, false);
        if (frozen) made.move_into_head_pages(rig);
        for (Span& span : made.spans) {
          span.window_start = span.first_position - (span.rows == 1 ? 7 : 0);
          span.window_slots = span.growing_slots + span.window_start;
          span.frozen_heads = rig.put(std::vector<uint64_t>{1});
        }
        made.op.spans.data = rig.put(made.spans);
        made.op.window = frozen ? 0 : 128;
        if (frozen) made.op.frozen = {0, 4, 128};
        rig->attend(made.op);
        return rig.get(made.op.output);
      });
    }
  }
}

TEST_P(Attention, MoveEntries) {
  for (const HeadShape& shape : kShapes) {
    for (int variant = 0; variant < 6; ++variant) {
      SCOPED_TRACE(concat("heads of ", shape.key_dim, ", variant ", variant));
      const bool fp8 = variant >= 4;
      const auto [actual, expected] = both([&](Rig& rig) {
        AttentionRig made(rig, shape, {{90, 1}, {90, 90}}, fp8);
        if (variant % 2 == 1) made.move_into_head_pages(rig);
        const int pairs = variant == 2 ? 0 : shape.key_dim / (variant == 3 ? 4 : 2);
        rig->move_entries({made.op.cache, 90, rig.put(made.slots[variant % 3 == 1 ? 1 : 0]),
                           rig.put(made.slots[1]),
                           pairs > 0 ? rig.input(1, 2 * pairs, 0.7F, DType::f32) : Rows()});
        const CacheView& cache = made.op.cache;
        const auto entries = static_cast<int>(cache.slots * (cache.head_pages != nullptr ? 1 : cache.heads));
        Floats all = join({rig.get(Rows{cache.keys, cache.type, entries, cache.key_dim}),
                           rig.get(Rows{cache.values, cache.type, entries, cache.value_dim})});
        std::ranges::replace_if(
            all, [](float value) { return std::isnan(value); }, 1.0F);
        return all;
      });
      // A value on the border between two FP8 numbers may round to either.
      expect_close(actual, expected, fp8 ? 0x1p-3 : tolerance(1));
    }
  }
}

TEST_P(Attention, Sparse) {
  constexpr int kCapacity = 150;
  for (const HeadShape& shape : kShapes) {
    for (const bool fp8 : {false, true}) {
      SCOPED_TRACE(concat(shape.heads, " heads of ", shape.key_dim, ", fp8 ", fp8));
      expect_agreement(kRoundings, [&](Rig& rig) {
        AttentionRig made(rig, shape, {{400, fp8 ? 1 : 11}}, fp8);
        std::vector<int32_t> slots;
        std::vector<int32_t> counts;
        for (int i = 0; i < made.op.queries.rows * shape.kv_heads; ++i) {
          std::shuffle(made.slots[0].begin(), made.slots[0].end(), rig.random());
          counts.push_back(i == 0 ? kCapacity : 1 + static_cast<int>(rig.random()() % kCapacity));
          slots.insert(slots.end(), made.slots[0].begin(), made.slots[0].begin() + counts.back());
          slots.resize(counts.size() * kCapacity, 1 << 30);
        }
        made.op.selection = {rig.put(slots), rig.put(counts), kCapacity};
        add_sink_and_gate(rig, made.op, shape, fp8);
        rig->attend(made.op);
        return rig.get(made.op.output);
      });
    }
  }
}

}  // namespace
}  // namespace hysparse::test
