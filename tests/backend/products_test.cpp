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

TEST_P(Products, LinearWithOffsetsSubgroupsAndTables) {
  for (const auto& [rows, in] : {std::pair{1, 1280}, {2, 96}, {1, 45}, {7, 768}, {13, 40}, {23, 576}}) {
    for (const MatrixFormat format : affine_formats_for(in)) {
      SCOPED_TRACE(concat(rows, "x", in, " ", format_name(format)));
      expect_agreement(4, [&](Rig& rig) {
        const Product product{rig.weight({37, in}, format), rig.put(rig.normal(37)), rig.output(rows, 37)};
        rig->linear({rig.input(rows, in), {&product, 1}});
        return rig.get(product.output);
      });
    }
  }
}

TEST_P(Products, Route) {
  for (const RoutingPlan plan : {RoutingPlan{5, 3},
                                 {4, 4},
                                 {512, 10},
                                 {128, 8, RouterScore::softmax},
                                 {33, 1, RouterScore::softmax, false, 2.5F},
                                 {384, 6, RouterScore::sigmoid, false, 1, RouterBias::ranked_logits},
                                 {32, 4, RouterScore::softmax, true, 1, RouterBias::logits}}) {
    for (const int rows : {1, 37}) {
      SCOPED_TRACE(concat(plan.experts, " experts, ", rows, " rows"));
      const auto [actual, expected] = both([&](Rig& rig) {
        const Rows weights = rig.output(rows, plan.chosen, DType::f32);
        int32_t* experts = rig.put(std::vector<int32_t>(static_cast<size_t>(rows) * plan.chosen, -1));
        // Exact in bf16, so that no back end has a reason to choose differently.
        const Rows input =
            rig.rows(rig.get(rig.input(rows, 128, 1, DType::bf16)), 128, rig.activation_type());
        const bool biased = plan.score == RouterScore::sigmoid || plan.bias == RouterBias::logits;
        const float* bias = biased ? rig.put(rig.normal(plan.experts, 0.1F)) : nullptr;
        rig->route({input, rig.weight({plan.experts, 128}, {DType::bf16}), bias, plan, experts,
                    weights.as<float>(), 1, rows > 1 ? rig.put(rig.normal(plan.experts, 0.2F, 1)) : nullptr});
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
      MatrixFormat own = format;
      if (format.quantized() && cols % format.group != 0) own.group = cols;
      return format.simple() || cols % 32 == 0 ? own : MatrixFormat{DType::int4, cols};
    };
    const bool gated = shape.activation != Activation::relu_squared;
    return GatedWeights{rig.weight({gated ? 2 * width : width, shape.hidden, count}, fitted(shape.hidden),
                                   gated ? WeightUse::gate_up : WeightUse::product),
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
    if (shape.activation == Activation::clamped_swiglu) {
      op.experts.gate_up_bias = rig.put(rig.normal(int64_t{2} * shape.experts * shape.expert_width, 5));
      op.experts.down_bias = rig.put(rig.normal(int64_t{shape.experts} * shape.hidden, 10));
    }
    op.chosen = shape.chosen;
    op.chosen_experts = rig.put(chosen);
    op.chosen_weights = rig.put(rig.normal(std::ssize(chosen), 0.1F, 0.5F));
    if (op.dense && shape.rows % 3 != 1) op.dense_gates = rig.put(rig.normal(shape.rows));
  }
  rig->feed_forward(op);
  return rig.get(op.output);
}

TEST_P(Products, FeedForward) {
  for (const FfnCase shape : {FfnCase{1, 48, 80, 5, 3, 16},
                              {41, 48, 0, 5, 3, 16},
                              {6, 45, 27, 0, 0, 0, Activation::gelu_tanh},
                              {5, 64, 64, 3, 2, 32, Activation::relu_squared},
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

TEST_P(Products, FeedForwardWithOffsetsSubgroupsAndTables) {
  for (const FfnCase shape : {FfnCase{1, 96, 32, 4, 2, 64}, {19, 64, 32, 3, 2, 32}}) {
    for (const MatrixFormat format : affine_formats_for(shape.hidden)) {
      SCOPED_TRACE(concat(shape.rows, " ", format_name(format)));
      expect_agreement(16, [&](Rig& rig) { return run_ffn(rig, shape, format); });
    }
  }
}

TEST_P(Products, ExpertsWithBiasesAndLimits) {
  for (const auto& [rows, hidden, width] :
       {std::tuple{1, 96, 160}, {3, 64, 20}, {30, 576, 32}, {200, 32, 32}}) {
    for (const MatrixFormat format : {MatrixFormat{DType::bf16}, {DType::fp4, kMxfp4Group}}) {
      SCOPED_TRACE(concat(rows, "x", hidden, " ", name_of(format.type)));
      const FfnCase shape{rows, hidden, 0, 3, 2, width, Activation::clamped_swiglu};
      expect_agreement(12, [&](Rig& rig) { return run_ffn(rig, shape, format); });
    }
  }
}

// Shapes that reach each of the GPU's kernels, and are too slow to repeat for every other back end.
HYSPARSE_GPU_SUITE(GpuProducts);

std::vector<MatrixFormat> packed_formats(int cols) {
  std::vector<MatrixFormat> formats = affine_formats_for(cols);
  formats.insert(formats.end(), {{DType::bf16},
                                 {DType::fp8, cols},
                                 {DType::int8, cols % 32 == 0 ? 32 : cols},
                                 {DType::int4, cols % 96 == 0 ? 96 : cols}});
  return formats;
}

TEST_P(GpuProducts, Linear) {
  struct Case {
    int rows, out, in;
  };
  // Thin rings that wrap; each height of batch; split columns; more items than multiprocessors.
  for (const Case shape : {Case{1, 40, 16416},
                           {2, 40, 8448},
                           {6, 40, 8448},
                           {15, 40, 8448},
                           {13, 70, 8648},
                           {17, 300, 1056},
                           {90, 101, 1056},
                           {140, 260, 200},
                           {370, 68, 2112},
                           {2300, 2820, 8},
                           {200, 40, 288}}) {
    for (const MatrixFormat format : packed_formats(shape.in)) {
      SCOPED_TRACE(concat(shape.rows, "x", shape.out, "x", shape.in, " ", format_name(format)));
      expect_agreement(4, [&](Rig& rig) {
        const std::array products{Product{rig.weight({shape.out, shape.in}, format),
                                          rig.put(rig.normal(shape.out)), rig.output(shape.rows, shape.out)}};
        rig->linear({rig.input(shape.rows, shape.in), products});
        return rig.get(products[0].output);
      });
    }
  }
}

// A product large enough for cuBLAS. Its rows repeat, so that the reference computes only the first few.
Floats run_large_linear(Rig& rig, MatrixFormat format) {
  constexpr int kDistinct = 5;
  const int repeats = rig->traits().device == Device::reference ? 1 : 416;
  const Floats rows = rig.get(rig.input(kDistinct, 1056));
  const std::array products{
      Product{rig.weight({1040, 1056}, format), nullptr, rig.output(kDistinct * repeats, 1040)}};
  rig->linear({rig.rows(join(std::vector(repeats, rows)), 1056, rig.activation_type()), products});
  return rig.get(products[0].output.slice(kDistinct * (repeats - 1), kDistinct));
}

TEST_P(GpuProducts, LargeLinear) {
  for (const MatrixFormat format : packed_formats(1056)) {
    SCOPED_TRACE(format_name(format));
    expect_agreement(4, [&](Rig& rig) { return run_large_linear(rig, format); });
  }
}

// Enough work for Hopper's pairs of blocks. Every row is one of a few, so that the reference computes only
// those.
Floats run_many_rows(Rig& rig, int rows, int hidden, int width, DType type) {
  constexpr int kDistinct = 7;
  const auto repeated = [&](const Floats& few) {
    Floats many = join(std::vector(ceil_div(rows, kDistinct), few));
    many.resize(few.size() / kDistinct * rows);
    return many;
  };
  const auto weight = [&](MatrixShape shape, WeightUse use) {
    return rig.weight(shape, {type, type == DType::fp8 ? shape.cols : 0}, use);
  };
  const bool whole = rig->traits().device != Device::reference;
  const Rows few = rig.input(kDistinct, hidden);
  const Rows input = whole ? rig.rows(repeated(rig.get(few)), hidden, rig.activation_type()) : few;
  const FeedForward op{
      .input = input,
      .dense = {weight({2 * width, hidden}, WeightUse::gate_up), weight({hidden, width}, WeightUse::product)},
      .output = rig.output(input.rows, hidden)};
  const std::array products{Product{weight({2 * width, hidden}, WeightUse::product),
                                    rig.put(rig.normal(2 * width)), rig.output(input.rows, 2 * width)}};
  rig->feed_forward(op);
  rig->linear({input, products});
  const auto all = [&](const Rows& output) { return whole ? rig.get(output) : repeated(rig.get(output)); };
  return join({all(op.output), all(products[0].output)});
}

TEST_P(GpuProducts, ManyRowsOfBf16) {
  for (const auto& [rows, width] : {std::pair{1030, 2110}, {1500, 2810}, {2300, 2810}, {2700, 1402}}) {
    SCOPED_TRACE(concat(rows, "x", width));
    expect_agreement(12, [&](Rig& rig) { return run_many_rows(rig, rows, 328, width, DType::bf16); });
  }
}

TEST_P(GpuProducts, QuantizedActivationsStayWithinTheirRounding) {
  BackendOptions options = GetParam().options;
  options.quantize_activations = true;
  const auto quantizing = open_backend(Device::cuda, options);
  for (const auto& [rows, hidden, width] :
       {std::array{1030, 304, 2110}, {1500, 1456, 2816}, {2700, 816, 9008}}) {
    SCOPED_TRACE(concat(rows, "x", width));
    Rig rig(*quantizing, quantizing->traits());
    const auto run = [&](Rig& own) { return run_many_rows(own, rows, hidden, width, DType::fp8); };
    // E4M3 has four bits fewer than bf16.
    expect_close(run(rig), both(run).second, 16 * tolerance(3));
  }
}

TEST_P(GpuProducts, FeedForward) {
  for (const FfnCase shape : {FfnCase{1, 576, 1056, 12, 10, 96},
                              {2, 768, 256, 40, 4, 256},
                              {7, 192, 40, 40, 4, 1056},
                              {12, 96, 200, 0, 0, 0},
                              {500, 288, 96, 4, 2, 160},
                              {300, 96, 0, 170, 3, 32},
                              {20, 1056, 24, 3, 1, 12},
                              {20, 1056, 25, 3, 1, 32, Activation::relu_squared},
                              {500, 288, 96, 4, 2, 160, Activation::relu_squared},
                              {300, 96, 0, 170, 3, 32, Activation::clamped_swiglu}}) {
    for (const MatrixFormat format : packed_formats(shape.hidden)) {
      SCOPED_TRACE(concat(shape.rows, "x", shape.hidden, " ", format_name(format)));
      expect_agreement(format.simple() ? 12 : 16, [&](Rig& rig) { return run_ffn(rig, shape, format); });
    }
  }
}

TEST_P(GpuProducts, RoutingBreaksTiesByIndex) {
  constexpr int kRows = 140;
  for (const int chosen : {10, 40}) {
    const auto [actual, expected] = both([&](Rig& rig) {
      // With no input, only the bias tells experts apart.
      Floats bias = rig.normal(300);
      for (float& value : bias) value = std::round(value);
      int32_t* experts = rig.put(std::vector<int32_t>(size_t{kRows} * chosen, -1));
      rig->route({rig.rows(Floats(size_t{kRows} * 8), 8, rig.activation_type()),
                  rig.weight({300, 8}, {DType::bf16}),
                  rig.put(bias),
                  {300, chosen},
                  experts,
                  rig.output(kRows, chosen, DType::f32).as<float>()});
      return rig.get(experts, int64_t{kRows} * chosen);
    });
    EXPECT_EQ(actual, expected);
  }
}

TEST_P(GpuProducts, RandomWeightsHaveTheirDeviation) {
  constexpr int kSide = 288;
  for (const MatrixFormat format : all_formats_for(kSide)) {
    SCOPED_TRACE(format_name(format));
    Rig rig(backend(), backend().traits());
    const auto table = rig->random_weight({kSide, kSide}, format, WeightUse::table, 0.25F, 7);
    std::vector<Token> tokens(kSide);
    std::iota(tokens.begin(), tokens.end(), 0);
    const Rows rows = rig.output(kSide, kSide, DType::f32);
    rig->embed({table.get(), rig.put(tokens), 1, rows});
    const Floats values = rig.get(rows);
    EXPECT_NEAR(std::reduce(values.begin(), values.end(), 0.0) / (kSide * kSide), 0, 0.005);
    EXPECT_NEAR(std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0)) / kSide,
                0.25, 0.005);
  }
}

TEST_P(GpuProducts, ARepeatedStepSeesNewInputsAndSurvivesGrowingScratch) {
  expect_agreement(12, [](Rig& rig) {
    const auto gated = [&](int width) {
      return GatedWeights{rig.weight({2 * width, 64}, {DType::bf16}, WeightUse::gate_up),
                          rig.weight({64, width}, {DType::bf16})};
    };
    const FeedForward op{.input = rig.output(2, 64), .dense = gated(96), .output = rig.output(2, 64)};
    const FeedForward large{
        .input = rig.input(4200, 64), .dense = gated(2048), .output = rig.output(4200, 64)};
    std::vector<Floats> outputs;
    for (int step = 0; step < 5; ++step) {
      rig->copy(op.input.data, rig.input(2, 64).data, bytes_of(op.input.type, 128));
      rig->run_repeatable(1, [&] { rig->feed_forward(op); });
      outputs.push_back(rig.get(op.output));
      if (step == 2 && rig->traits().device == Device::cuda) rig->feed_forward(large);
    }
    return join(outputs);
  });
}

TEST_P(GpuProducts, RunningOutOfMemoryIsAnErrorThatPasses) {
  try {
    backend().allocate(backend().free_bytes() * 64);
    FAIL() << "the allocation succeeded";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::out_of_memory);
  }
  expect_agreement(12, [](Rig& rig) { return run_ffn(rig, {1, 48, 80, 5, 3, 16}, {DType::bf16}); });
}

}  // namespace
}  // namespace hysparse::test
