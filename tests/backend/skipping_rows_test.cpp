// What skipping policies ask of rows and experts.
#include <algorithm>
#include <numeric>

#include "support/rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_OPERATION_SUITE(SkippingRows);

TEST_P(SkippingRows, MeasureUpdate) {
  for (const int cols : {7, 64, 1000, 5120}) {
    expect_agreement(1, [&](Rig& rig) {
      const Rows progress = rig.output(5, 2, DType::f32);
      const MeasureUpdate op{.sums = rig.input(5, cols, 2, DType::f32),
                             .update = rig.input(5, cols),
                             .update_norm = cols < 100 ? rig.put(rig.normal(cols)) : nullptr,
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
  for (const int rows : {1, 3, 37}) {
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

HYSPARSE_GPU_SUITE(SkippingRowsOnGpu);

TEST_P(SkippingRowsOnGpu, PermutesMoreThanTheCacheHolds) {
  for (const int cols : {1101, 1100}) {
    Rig rig(backend(), backend().traits());
    std::vector<int32_t> order(4000);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin() + 64, order.end(), rig.random());
    std::vector<int32_t> words(order.size() * cols);
    std::iota(words.begin(), words.end(), 0);
    const Rows rows{rig.put(words), DType::f32, static_cast<int>(order.size()), cols};
    rig->permute_rows({rows, rig.put(order)});
    for (int32_t& word : words) word = order[word / cols] * cols + word % cols;
    EXPECT_TRUE(rig.get(rows.as<int32_t>(), std::ssize(words)) == words);
  }
}

}  // namespace
}  // namespace hysparse::test
