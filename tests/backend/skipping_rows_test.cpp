// What skipping policies ask of rows and FFNs.
#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "support/rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_OPERATION_SUITE(SkippingRows);

TEST_P(SkippingRows, MeasureUpdate) {
  for (const int cols : {7, 1000}) {
    expect_agreement(1, [&](Rig& rig) {
      const Rows progress = rig.output(5, 2, DType::f32);
      const MeasureUpdate op{.sums = rig.input(5, cols, 2, DType::f32),
                             .update = rig.input(5, cols),
                             .update_norm = cols == 7 ? rig.put(rig.normal(cols)) : nullptr,
                             .epsilon = 1e-6F,
                             .entropies = rig.input(5, 3, 1, DType::f32),
                             .output = progress.as<Progress>()};
      rig->measure_update(op);
      return join({rig.get(op.sums), rig.get(progress)});
    });
  }
}

TEST_P(SkippingRows, PermuteRows) {
  for (const int cols : {7, 1000}) {
    const auto [actual, expected] = both([&](Rig& rig) {
      const Rows rows = rig.input(50, cols, 1, DType::f32);
      std::vector<int32_t> order(rows.rows);
      std::iota(order.begin(), order.end(), 0);
      std::shuffle(order.begin(), order.end(), rig.random());
      rig->permute_rows({rows, rig.put(order)});
      return rig.get(rows);
    });
    EXPECT_EQ(actual, expected);
  }
}

TEST_P(SkippingRows, FewerExperts) {
  for (const int rows : {1, 37}) {
    expect_agreement(12, [&](Rig& rig) {
      const RoutingPlan plan{8, 4, RouterScore::softmax, rows == 1};
      const Rows input = rig.rows(rig.get(rig.input(rows, 128, 1, DType::bf16)), 128, rig.activation_type());
      const Rows weights = rig.output(rows, plan.chosen, DType::f32);
      int32_t* experts = rig.put(std::vector<int32_t>(static_cast<size_t>(rows) * plan.chosen));
      rig->route(
          {input, rig.weight({8, 128}, {DType::bf16}), nullptr, plan, experts, weights.as<float>(), 0.6F});
      const std::vector<int32_t> chosen = rig.get(experts, int64_t{rows} * plan.chosen);
      EXPECT_GE(std::count(chosen.begin(), chosen.end(), kNoExpert), rows);
      const FeedForward op{.input = input,
                           .experts = {rig.weight({128, 128, 8}, {DType::bf16}, WeightUse::gate_up),
                                       rig.weight({128, 64, 8}, {DType::bf16})},
                           .chosen = plan.chosen,
                           .chosen_experts = experts,
                           .chosen_weights = weights.as<float>(),
                           .output = rig.output(rows, 128)};
      rig->feed_forward(op);
      return rig.get(op.output);
    });
  }
}

struct NeuronCase {
  int rows, hidden, width, group;
  float threshold;
  int most;
  int rank = 0;
};

// The outputs, and how many groups each row left out.
std::pair<Floats, std::vector<int32_t>> run_neuron_skipping(Rig& rig, const NeuronCase& test,
                                                            MatrixFormat format) {
  const auto fitted = [&](int cols) {
    return MatrixFormat{format.type, format.quantized() && cols % format.group != 0 ? cols : format.group};
  };
  const bool single = test.group == 1;
  FeedForward op{.input = rig.input(test.rows, test.hidden),
                 .dense = {rig.weight({2 * test.width, test.hidden}, fitted(test.hidden),
                                      single ? WeightUse::gate_up_by_neuron : WeightUse::gate_up_by_group),
                           rig.weight({test.hidden, test.width}, fitted(test.width),
                                      single ? WeightUse::down_by_neuron : WeightUse::down_by_group)},
                 .output = rig.output(test.rows, test.hidden)};
  int32_t* skipped = rig.put(std::vector<int32_t>(test.rows));
  if (test.most > 0) op.skipping = {test.group, test.threshold, test.most, nullptr, nullptr, skipped};
  if (test.rank > 0) {
    op.skipping.predictor_first = rig.weight({test.rank, test.hidden}, {DType::bf16});
    op.skipping.predictor_second = rig.weight({test.width, test.rank}, {DType::bf16});
  }
  rig->feed_forward(op);
  return {rig.get(op.output), rig.get(skipped, test.rows)};
}

TEST_P(SkippingRows, FewerNeurons) {
  for (const NeuronCase test : {NeuronCase{1, 128, 256, 1, 0.3F, 200},
                                {3, 128, 256, 1, kAnyScore, 100},
                                {20, 45, 27, 1, 0.5F, 8},
                                {1, 128, 256, 1, 0.4F, 128, 32},
                                {1, 128, 256, 16, kAnyScore, 9},
                                {2, 64, 128, 16, 0.9F, 6, 32},
                                {1, 128, 128, 1, 0, 0},
                                {70, 64, 128, 1, 0, 0},
                                {70, 64, 128, 16, 0, 0}}) {
    for (const MatrixFormat format : formats_for(test.hidden)) {
      SCOPED_TRACE(concat(test.rows, "x", test.width, " by ", test.group, ", rank ", test.rank, ", ",
                          name_of(format.type), "/", format.group));
      const auto [actual, expected] = both([&](Rig& rig) { return run_neuron_skipping(rig, test, format); });
      expect_close(actual.first, expected.first, tolerance(12));
      for (int row = 0; row < test.rows; ++row) EXPECT_NEAR(actual.second[row], expected.second[row], 1);
    }
  }
}

}  // namespace
}  // namespace hysparse::test
