#include <algorithm>
#include <array>
#include <numeric>

#include "base/fail.h"
#include "support/rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_OPERATION_SUITE(Products);

TEST_P(Products, Linear) {
  struct Case {
    int rows, out, in;
  };
  for (const Case shape : {Case{1, 101, 45},
                           {3, 96, 48},
                           {70, 33, 32},
                           {1, 256, 512},
                           {8, 128, 256},
                           {23, 128, 256},
                           {140, 128, 256}}) {
    for (const MatrixFormat format : formats_for(shape.in)) {
      SCOPED_TRACE(
          concat(shape.rows, "x", shape.out, "x", shape.in, " ", name_of(format.type), "/", format.group));
      expect_agreement(3, [&](Rig& rig) {
        const std::array products{
            Product{rig.weight({shape.out, shape.in}, format), rig.put(rig.normal(shape.out)),
                    rig.output(shape.rows, shape.out)},
            Product{rig.weight({64, shape.in}, format, WeightUse::table), nullptr,
                    rig.output((shape.rows + 1) / 2, 64, DType::f32)},
            Product{rig.weight({4, shape.in}, {DType::bf16}), nullptr, rig.output(shape.rows, 4)}};
        rig->linear({rig.input(shape.rows, shape.in), products});
        return join({rig.get(products[0].output), rig.get(products[1].output), rig.get(products[2].output)});
      });
    }
  }
}

TEST_P(Products, Route) {
  for (const RoutingPlan plan : {RoutingPlan{5, 3},
                                 {4, 4},
                                 {512, 10},
                                 {128, 8, RouterScore::softmax},
                                 {33, 1, RouterScore::softmax, false, 2.5F}}) {
    for (const int rows : {1, 37}) {
      SCOPED_TRACE(concat(plan.experts, " experts, ", rows, " rows"));
      const auto [actual, expected] = both([&](Rig& rig) {
        const Rows weights = rig.output(rows, plan.chosen, DType::f32);
        int32_t* experts = rig.put(std::vector<int32_t>(static_cast<size_t>(rows) * plan.chosen, -1));
        // Exact in bf16, so that no back end has a reason to choose differently.
        const Rows input =
            rig.rows(rig.get(rig.input(rows, 128, 1, DType::bf16)), 128, rig.activation_type());
        const float* bias =
            plan.score == RouterScore::sigmoid ? rig.put(rig.normal(plan.experts, 0.1F)) : nullptr;
        rig->route({input, rig.weight({plan.experts, 128}, {DType::bf16}), bias, plan, experts,
                    weights.as<float>()});
        return std::pair{rig.get(experts, int64_t{rows} * plan.chosen), rig.get(weights)};
      });
      EXPECT_EQ(actual.first, expected.first);
      expect_close(actual.second, expected.second, 1e-4);
    }
  }
}

struct FfnCase {
  int rows, hidden, dense_width, experts, chosen, expert_width;
  Activation activation = Activation::silu;
};

Floats run_ffn(Rig& rig, const FfnCase& shape, MatrixFormat format) {
  const auto weights = [&](int width, int count) {
    const auto fitted = [&](int cols) {
      return MatrixFormat{format.type, format.quantized() && cols % format.group != 0 ? cols : format.group};
    };
    return GatedWeights{
        rig.weight({2 * width, shape.hidden, count}, fitted(shape.hidden), WeightUse::gate_up),
        rig.weight({shape.hidden, width, count}, fitted(width))};
  };
  FeedForward op{.input = rig.input(shape.rows, shape.hidden),
                 .activation = shape.activation,
                 .output = rig.output(shape.rows, shape.hidden)};
  if (shape.dense_width > 0) op.dense = weights(shape.dense_width, 1);
  if (shape.experts > 0) {
    // The last expert gets no rows.
    std::vector<int32_t> order(shape.experts - 1);
    std::iota(order.begin(), order.end(), 0);
    std::vector<int32_t> chosen;
    for (int row = 0; row < shape.rows; ++row) {
      std::shuffle(order.begin(), order.end(), rig.random());
      chosen.insert(chosen.end(), order.begin(), order.begin() + shape.chosen);
    }
    op.experts = weights(shape.expert_width, shape.experts);
    op.chosen = shape.chosen;
    op.chosen_experts = rig.put(chosen);
    op.chosen_weights = rig.put(rig.normal(std::ssize(chosen), 0.1F, 0.5F));
  }
  rig->feed_forward(op);
  return rig.get(op.output);
}

TEST_P(Products, FeedForward) {
  for (const FfnCase shape : {FfnCase{1, 48, 80, 5, 3, 16},
                              {41, 48, 0, 5, 3, 16},
                              {6, 45, 27, 0, 0, 0, Activation::gelu_tanh},
                              {1, 256, 128, 6, 2, 128},
                              {8, 128, 128, 6, 2, 128},
                              {40, 128, 64, 3, 2, 64, Activation::gelu_tanh}}) {
    for (const MatrixFormat format : formats_for(shape.hidden)) {
      SCOPED_TRACE(concat(shape.rows, "x", shape.hidden, " ", name_of(format.type), "/", format.group));
      // Rows differ in size, since the gate's product is not normal, so a large row's errors count double.
      expect_agreement(12, [&](Rig& rig) { return run_ffn(rig, shape, format); });
    }
  }
}

}  // namespace
}  // namespace hysparse::test
