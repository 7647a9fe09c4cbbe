// What only the cpu back end has: INT8 activations, its ways of cutting up work, and its threads.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <numeric>

#include "base/fail.h"
#include "support/attention_rig.h"

namespace hysparse::test {
namespace {

std::vector<Target> cpu_targets() {
  const auto is_cpu = [](const Target& target) { return target.device == Device::cpu; };
  if (std::none_of(tuned_targets().begin(), tuned_targets().end(), is_cpu)) return {};
  return {{"cpu_exact", Device::cpu, {.threads = 3}},
          {"cpu_int8", Device::cpu, {.threads = 2, .quantize_activations = true}},
          {"cpu_int8_portable",
           Device::cpu,
           {.threads = 1, .portable_kernels = true, .quantize_activations = true}}};
}

using Cpu = OperationTest;
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Cpu);
INSTANTIATE_TEST_SUITE_P(On, Cpu, testing::ValuesIn(cpu_targets()), target_name);

std::vector<Target> bf16_targets() {
  std::vector<Target> targets = tuned_targets();
  std::erase_if(targets, [](const Target& target) { return target.name != "cpu_bf16"; });
  return targets;
}

HYSPARSE_SUITE_ON(CpuInBf16, OperationTest, bf16_targets());

// Rows that INT8 holds exactly, with another scale in each group of 32. The first two are at its limits.
Rows whole_number_input(Rig& rig, int rows, int cols) {
  Floats values;
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < cols; ++col) {
      const int level = row < 2 || col % 32 == 0 ? 127 : static_cast<int>(rig.random()() % 255) - 127;
      values.push_back(std::ldexp(static_cast<float>(row == 1 ? -level : level), -5 - (row + col / 32) % 3));
    }
  }
  return rig.rows(values, cols, DType::f32);
}

// Every level occurs, and the first two rows are all of the lowest and all of the highest.
Matrix integer_matrix(MatrixShape shape, MatrixFormat format, float scale_factor) {
  Matrix matrix = arbitrary_matrix(shape, format, 0.1F, 7);
  const auto bytes = std::make_shared<std::vector<std::byte>>(matrix.row(0), matrix.row(shape.rows));
  const bool nibbles = bits_of(format.type) < 8;
  std::memset(bytes->data(), nibbles ? 0 : 0x80, matrix.row_bytes());
  std::memset(bytes->data() + matrix.row_bytes(), nibbles ? 0xff : 0x7f, matrix.row_bytes());
  matrix.data = {bytes, bytes->data()};
  for (float& scale : matrix.scales) scale *= scale_factor;
  return matrix;
}

TEST_P(Cpu, IntegerProductsAreExactOnInputsThatFit) {
  for (const auto& [rows, cols] : {std::pair{1, 256}, {2, 45}, {1, 576}, {9, 576}, {271, 32}}) {
    for (const MatrixFormat format : all_formats_for(cols)) {
      if (!format.quantized() || format.type == DType::fp8) continue;
      for (const float scale_factor : {1.0F, 1.001F}) {  // the second leaves scales that bf16 cannot hold
        SCOPED_TRACE(concat(rows, "x", cols, " ", format_name(format), " ", scale_factor));
        expect_agreement(3, [&, rows = rows, cols = cols](Rig& rig) {
          const auto weight =
              rig->prepare(integer_matrix({38, cols}, format, scale_factor), WeightUse::product);
          const Product product{weight.get(), nullptr, rig.output(rows, 38)};
          rig->linear({whole_number_input(rig, rows, cols), {&product, 1}});
          return rig.get(product.output);
        });
      }
    }
  }
}

// They reach the tiles, blocks and slices of bf16 products, where the processor has those.
TEST_P(CpuInBf16, LongProductsOfManyRows) {
  for (const auto& [rows, cols] : {std::pair{3, 96}, {21, 45}, {35, 2336}, {290, 64}}) {
    for (const MatrixFormat format : all_formats_for(cols)) {
      SCOPED_TRACE(concat(rows, "x", cols, " ", format_name(format)));
      expect_agreement(4, [&, rows = rows, cols = cols](Rig& rig) {
        const Product product{rig.weight({38, cols}, format), nullptr, rig.output(rows, 38)};
        rig->linear({rig.input(rows, cols), {&product, 1}});
        return rig.get(product.output);
      });
    }
  }
}

TEST_P(Cpu, ActivationsAreRoundedOnlyOnRequest) {
  constexpr int kRows = 280;
  const auto [actual, expected] = both([&](Rig& rig) {
    std::vector<int32_t> experts(kRows);
    for (int32_t& expert : experts) expert = static_cast<int32_t>(rig.random()() % 2);
    const auto weights = [&](MatrixFormat format, int count) {
      return GatedWeights{rig.weight({128, 64, count}, format, WeightUse::gate_up),
                          rig.weight({64, 64, count}, format)};
    };
    const FeedForward op{rig.input(kRows, 64),
                         Activation::silu,
                         weights({DType::int8, 64}, 1),
                         weights({DType::int4, 32}, 2),
                         1,
                         rig.put(experts),
                         rig.put(Floats(kRows, 1)),
                         rig.output(kRows, 64)};
    rig->feed_forward(op);
    return rig.get(op.output);
  });
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    errors += std::pow(actual[i] - expected[i], 2);
    squares += std::pow(expected[i], 2);
  }
  // A step is about 2.4 / 127 of a normal input's deviation, so a rounding errs by 0.55%. There are three,
  // and the hidden rows, which have heavier tails, count double.
  const bool rounds = GetParam().options.quantize_activations;
  EXPECT_LT(std::sqrt(errors / squares), rounds ? 0.02 : tolerance(1));
  EXPECT_GE(std::sqrt(errors / squares), rounds ? 0.002 : 0);
}

// The predictor's inputs are never rounded, so both sides keep the same neurons.
TEST_P(Cpu, RoundedActivationsMeetSomeInt4Neurons) {
  for (const auto& [hidden, group] : {std::pair{96, 32}, {45, 0}}) {
    const auto [actual, expected] = both([&, hidden = hidden, group = group](Rig& rig) {
      const FeedForward op{.input = rig.input(3, hidden),
                           .dense = {rig.weight({320, hidden}, {DType::int4, group > 0 ? group : hidden},
                                                WeightUse::gate_up_by_neuron),
                                     rig.weight({hidden, 160}, {DType::int4, group > 0 ? group : 160},
                                                WeightUse::down_by_neuron)},
                           .output = rig.output(3, hidden),
                           .skipping = {1, kAnyScore, 61, rig.weight({8, hidden}, {DType::int8, hidden}),
                                        rig.weight({160, 8}, {})}};
      rig->feed_forward(op);
      return rig.get(op.output);
    });
    expect_close(actual, expected, GetParam().options.quantize_activations ? 0.05 : tolerance(12));
  }
}

TEST_P(Cpu, AttentionInManyBlocksAndInPieces) {
  for (const auto& tails : {std::vector<Tail>{{450, 70}}, std::vector<Tail>(60, {40, 3})}) {
    for (const int window : {0, 400}) {
      expect_agreement(16, [&](Rig& rig) {
        const AttentionRig made(rig, {3, 1, 16, 8}, tails, false, window);
        rig->attend(made.op);
        return rig.get(made.op.output);
      });
    }
  }
}

TEST_P(Cpu, SelectionBeyondTheWorkspaceEqualsThatOfSingleRows) {
  if (GetParam().options.portable_kernels) GTEST_SKIP() << "slow, and the batching is the same";
  constexpr int kRows = 33;  // of 64 heads and 2^16 keys: one more than the workspace has maxima for
  constexpr SelectionPlan kPlan{8, 1, 2};
  Rig rig(backend(), backend().traits());
  const AttentionRig made(rig, {64, 1, 4, 1}, {{1 << 16, kRows}}, false);
  const auto select = [&](int first, int rows) {
    Span span = made.spans[0];
    span.first_position += first;
    span.rows = rows;
    Attend op = made.op;
    op.queries = op.queries.slice(first, rows);
    op.spans.host = {&span, 1};
    const SelectionView view{rig.put(std::vector<int32_t>(size_t{kRows} * kPlan.capacity())),
                             rig.put(std::vector<int32_t>(kRows)), kPlan.capacity()};
    rig->attend_select({op, kPlan, rows, view});
    return view.slots;
  };
  const int32_t* together = select(0, kRows);
  for (const int row : {0, kRows - 2, kRows - 1}) {
    EXPECT_EQ(rig.get(together + ptrdiff_t{row} * kPlan.capacity(), kPlan.capacity()),
              rig.get(select(row, 1), kPlan.capacity()));
  }
}

TEST_P(Cpu, AnyThreadMayCall) {
  Rig rig(backend(), backend().traits());
  const Weight* weight = rig.weight({512, 256}, {DType::bf16});
  const Rows input = rig.input(1, 256);
  const auto multiply = [&] {
    const Product product{weight, nullptr, rig.output(1, 512)};
    rig->linear({input, {&product, 1}});
    return rig.get(product.output);
  };
  const Floats first = multiply();
  for (int call = 0; call < 100; ++call) ASSERT_EQ(std::async(std::launch::async, multiply).get(), first);
}

}  // namespace
}  // namespace hysparse::test
