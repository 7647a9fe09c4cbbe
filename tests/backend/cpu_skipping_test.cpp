// The seams of the cpu back end's skipping: blocks of rows, ties, and its features together.
#include <algorithm>

#include "base/fail.h"
#include "support/attention_rig.h"

namespace hysparse::test {
namespace {

std::vector<Target> exact_cpu_targets() {
  std::vector<Target> targets = exact_targets();
  std::erase_if(targets, [](const Target& target) { return target.device != Device::cpu; });
  return targets;
}

HYSPARSE_SUITE_ON(CpuSkipping, OperationTest, exact_cpu_targets());

TEST_P(CpuSkipping, ManyRowsOfFewerNeurons) {
  constexpr int kRows = 259, kHidden = 70, kWidth = 96;
  for (const int group : {1, 16}) {
    for (const int rank : {0, 8}) {
      SCOPED_TRACE(concat("groups of ", group, ", rank ", rank));
      const auto [actual, expected] = both([&](Rig& rig) {
        Floats inputs = rig.normal(kRows * kHidden);
        std::fill_n(inputs.begin(), kHidden, 0.0F);  // in which all scores tie
        const FeedForward op{
            .input = rig.rows(inputs, kHidden, DType::f32),
            .dense = {rig.weight({2 * kWidth, kHidden}, {DType::int8, kHidden}, WeightUse::gate_up_by_neuron),
                      rig.weight({kHidden, kWidth}, {DType::int4, 32}, WeightUse::down_by_neuron)},
            .output = rig.output(kRows, kHidden),
            .skipping = {group, kAnyScore, 64 / group,
                         rank > 0 ? rig.weight({rank, kHidden}, {DType::f32}) : nullptr,
                         rank > 0 ? rig.weight({kWidth, rank}, {DType::f32}) : nullptr,
                         rig.put(std::vector<int32_t>(kRows))}};
        rig->feed_forward(op);
        return std::pair{rig.get(op.output), rig.get(op.skipping.skipped, kRows)};
      });
      expect_close(actual.first, expected.first, tolerance(12));
      EXPECT_EQ(actual.second, expected.second);
    }
  }
}

TEST_P(CpuSkipping, WeightsByNeuronGiveThePlainResultBitForBit) {
  for (const auto& [hidden, width] : {std::pair{45, 27}, {64, 96}}) {
    for (const MatrixFormat format : formats_for(hidden)) {
      SCOPED_TRACE(concat(hidden, " ", name_of(format.type), "/", format.group));
      const auto run = [&, hidden = hidden, width = width](WeightUse first, WeightUse second) {
        Rig rig(backend(), backend().traits());
        const int group = format.quantized() && width % format.group != 0 ? width : format.group;
        const FeedForward op{.input = rig.input(17, hidden),
                             .dense = {rig.weight({2 * width, hidden}, format, first),
                                       rig.weight({hidden, width}, {format.type, group}, second)},
                             .output = rig.output(17, hidden)};
        rig->feed_forward(op);
        return rig.get(op.output);
      };
      EXPECT_EQ(run(WeightUse::gate_up_by_neuron, WeightUse::down_by_neuron),
                run(WeightUse::gate_up, WeightUse::product));
    }
  }
}

TEST_P(CpuSkipping, EntropiesOfFrozenHeadsAtScatteredRows) {
  for (const FrozenReads frozen : {FrozenReads{0, 4, 16}, {0, 110, 300}}) {
    for (const int step : {7, 290}) {
      expect_agreement(64, [&](Rig& rig) {
        AttentionRig made(rig, {6, 2, 32, 32}, {{900, 600}}, false);
        std::vector<int32_t> positions;
        for (int position = 300; position < 900; position += step) positions.push_back(position);
        const auto rows = static_cast<int>(positions.size());
        made.op.queries.rows = made.op.output.rows = made.spans[0].rows = rows;
        made.spans[0].frozen_heads = rig.put(std::vector<uint64_t>{1});
        made.op.spans.data = rig.put(made.spans);
        made.op.spans.positions = rig.put(positions);
        made.op.frozen = frozen;
        made.op.sinks = rig.put(Floats{-200, 0, 3, 200, 1, -1});
        made.op.entropies = rig.output(rows, 6, DType::f32);
        rig->attend(made.op);
        return join({rig.get(made.op.output), rig.get(made.op.entropies)});
      });
    }
  }
}

}  // namespace
}  // namespace hysparse::test
