// FFNs that skip neurons. Nothing that a score depends on needs rounding to bf16, so every precision must
// make the reference's choice, and a single wrong neuron fails.
#include <cmath>

#include "base/fail.h"
#include "support/rig.h"

namespace hysparse::test {
namespace {

struct NeuronCase {
  int rows, hidden, width, group;
  float threshold;
  int most;  // 0 runs without skipping
  int rank = 0;
  int experts = 0;
};

// Of -1, 0 and 1, times a power of two, so that sums of their products are exact.
Floats ternary(Rig& rig, int64_t count, int exponent = 0) {
  Floats values(count);
  for (float& value : values) value = std::ldexp(static_cast<float>(rig.random()() % 3) - 1, exponent);
  return values;
}

// Every weight is exact in bf16, scaled or not.
Matrix unrounded_matrix(Rig& rig, MatrixShape shape, MatrixFormat format) {
  const float deviation = 1 / std::sqrt(static_cast<float>(shape.cols));
  if (!format.quantized())
    return convert_matrix(random_matrix(shape, {DType::bf16}, deviation, rig.random()()), format);
  if (shape.cols % format.group != 0 || format.group % 32 != 0) format.group = shape.cols;
  Matrix matrix = random_matrix(shape, format, deviation, rig.random()());
  for (float& scale : matrix.scales)
    scale = std::ldexp(1.0F, std::ilogb(scale) + static_cast<int>(rig.random()() % 2));
  return matrix;
}

// The outputs, and how many groups each row left out.
std::pair<Floats, std::vector<int32_t>> run_neuron_case(Rig& rig, const NeuronCase& test,
                                                        MatrixFormat format) {
  const bool single = test.group == 1;
  const auto gate_up = rig->prepare(unrounded_matrix(rig, {2 * test.width, test.hidden}, format),
                                    single ? WeightUse::gate_up_by_neuron : WeightUse::gate_up_by_group);
  const auto down = rig->prepare(unrounded_matrix(rig, {test.hidden, test.width}, format),
                                 single ? WeightUse::down_by_neuron : WeightUse::down_by_group);
  Floats inputs = ternary(rig, int64_t{test.rows} * test.hidden);
  if (test.rows > 2) std::fill_n(inputs.begin(), test.hidden, 0.0F);  // in which all scores tie
  FeedForward op{.input = rig.rows(inputs, test.hidden, rig.activation_type()),
                 .dense = {gate_up.get(), down.get()},
                 .output = rig.output(test.rows, test.hidden)};
  int32_t* skipped = rig.put(std::vector<int32_t>(test.rows));
  if (test.most > 0) op.skipping = {test.group, test.threshold, test.most, nullptr, nullptr, skipped};
  std::unique_ptr<Weight> first;
  if (test.rank > 0) {
    const MatrixShape shape{test.rank, test.hidden};
    first = rig->prepare(
        encode_matrix(ternary(rig, shape.elements(), -std::ilogb(test.hidden) / 2), shape, {DType::bf16}),
        WeightUse::product);
    op.skipping.predictor_first = first.get();
    op.skipping.predictor_second = rig.weight({test.width, test.rank}, {DType::bf16});
  }
  if (test.experts > 0) {
    op.experts = {rig.weight({64, test.hidden, test.experts}, {DType::bf16}, WeightUse::gate_up),
                  rig.weight({test.hidden, 32, test.experts}, {DType::bf16})};
    op.chosen = 1;
    op.chosen_experts = rig.put(std::vector<int32_t>(test.rows, test.experts - 1));
    op.chosen_weights = rig.put(rig.normal(test.rows));
  }
  rig->feed_forward(op);
  return {rig.get(op.output), rig.get(skipped, test.rows)};
}

class NeuronTest : public OperationTest {
 protected:
  void expect_same_neurons(const NeuronCase& test, const std::vector<MatrixFormat>& formats) {
    for (const MatrixFormat format : formats) {
      SCOPED_TRACE(concat(test.rows, " rows of ", test.hidden, "x", test.width, " by ", test.group, ", rank ",
                          test.rank, ", ", name_of(format.type), "/", format.group));
      const auto [actual, expected] = both([&](Rig& rig) { return run_neuron_case(rig, test, format); });
      expect_close(actual.first, expected.first, tolerance(8));
      EXPECT_EQ(actual.second, expected.second);
    }
  }
};

HYSPARSE_SUITE_ON(FewerNeurons, NeuronTest, tuned_targets());
HYSPARSE_SUITE_ON(FewerNeuronsOnGpu, NeuronTest, gpu_targets());

TEST_P(FewerNeurons, InEveryFormat) {
  for (const NeuronCase test : {NeuronCase{1, 128, 256, 1, 0.3F, 200},
                                {3, 128, 256, 1, kAnyScore, 100},
                                {20, 45, 27, 1, 0.5F, 8},
                                {1, 128, 256, 1, 0.4F, 128, 32},
                                {1, 128, 256, 16, kAnyScore, 9},
                                {2, 64, 128, 16, 0.9F, 6, 32},
                                {2, 64, 64, 1, kAnyScore, 32, 0, 3},
                                {1, 128, 128, 1, 0, 0},
                                {70, 64, 128, 1, 0, 0},
                                {70, 64, 128, 16, 0, 0}}) {
    expect_same_neurons(test, formats_for(test.hidden));
  }
}

// Equal gate rows tie, and the outputs show which of them stayed.
TEST_P(FewerNeurons, TheEarlierNeuronWinsATie) {
  constexpr int kHidden = 32, kWidth = 1088;
  for (const int group : {1, 16}) {
    expect_agreement(8, [&](Rig& rig) {
      Floats values = ternary(rig, 2 * kWidth * kHidden, -2);
      for (int i = 32 * kHidden; i < kWidth * kHidden; ++i) values[i] = values[i - 32 * kHidden];
      const auto gate_up =
          rig->prepare(encode_matrix(values, {2 * kWidth, kHidden}, {DType::bf16}),
                       group == 1 ? WeightUse::gate_up_by_neuron : WeightUse::gate_up_by_group);
      const FeedForward op{.input = rig.rows(ternary(rig, 2 * kHidden), kHidden, rig.activation_type()),
                           .dense = {gate_up.get(), rig.weight({kHidden, kWidth}, {DType::bf16},
                                                               group == 1 ? WeightUse::down_by_neuron
                                                                          : WeightUse::down_by_group)},
                           .output = rig.output(2, kHidden),
                           .skipping = {group, kAnyScore, 848 / group}};
      rig->feed_forward(op);
      return rig.get(op.output);
    });
  }
}

TEST_P(FewerNeuronsOnGpu, EachKernelsEdges) {
  for (const NeuronCase test : {NeuronCase{8, 256, 1152, 1, kAnyScore, 1100},
                                {5, 96, 80, 16, 1.0F, 4},
                                {7, 160, 40, 1, 0.2F, 39, 16},
                                {1, 32, 64, 1, kAnyScore, 64},
                                {2, 1056, 96, 1, 0.5F, 40},
                                {13, 64, 96, 1, 0.3F, 50},
                                {13, 64, 96, 1, 0, 0},
                                {40, 96, 160, 1, 0.3F, 80},
                                {40, 96, 160, 16, kAnyScore, 5, 16}}) {
    expect_same_neurons(test, formats_for(test.hidden));
  }
}

TEST_P(FewerNeuronsOnGpu, LargeSizes) {
  for (const NeuronCase test : {NeuronCase{1, 128, 18944, 1, kAnyScore, 9000},
                                {2, 128, 12288, 1, 0.3F, 12000, 32},
                                {3, 128, 12288, 16, kAnyScore, 500},
                                {2, 4224, 384, 1, kAnyScore, 200},
                                {1, 4224, 384, 16, kAnyScore, 9, 16},
                                {1, 1056, 4096, 1, 0.2F, 4000, 16},
                                {2100, 32, 32, 1, 0.3F, 16},
                                {2100, 32, 32, 1, 0, 0}}) {
    expect_same_neurons(test, {{DType::bf16}, {DType::int4, 128}});
  }
}

// A product that was masked afterwards would let the NaNs through.
TEST_P(FewerNeurons, SkippedWeightsTakeNoPart) {
  constexpr int kHidden = 64, kWidth = 96;
  // The cpu back end has other kernels for many rows.
  const int many = GetParam().device == Device::cpu ? 30 : 8;
  for (const auto& [group, rows] : {std::pair{1, 1}, {16, 1}, {1, many}, {16, many}}) {
    Rig rig(backend(), backend().traits());
    Floats gate_up = rig.normal(2 * kWidth * kHidden);
    Floats down = rig.normal(kHidden * kWidth);
    for (int neuron = 0; neuron < kWidth; ++neuron) {
      for (int at = 0; neuron / group % 2 == 1 && at < kHidden; ++at) {
        gate_up[neuron * kHidden + at] = 0;
        gate_up[(kWidth + neuron) * kHidden + at] = down[at * kWidth + neuron] = NAN;
      }
    }
    const auto first =
        rig->prepare(encode_matrix(gate_up, {2 * kWidth, kHidden}, {}), WeightUse::gate_up_by_neuron);
    const auto second = rig->prepare(encode_matrix(down, {kHidden, kWidth}, {}), WeightUse::down_by_neuron);
    const FeedForward op{.input = rig.input(rows, kHidden, 0.1F),
                         .dense = {first.get(), second.get()},
                         .output = rig.output(rows, kHidden),
                         .skipping = {group, kAnyScore, kWidth / 2 / group}};
    rig->feed_forward(op);
    for (const float value : rig.get(op.output)) ASSERT_TRUE(std::isfinite(value)) << group;
  }
}

TEST_P(FewerNeuronsOnGpu, AReplayedStepChoosesAfresh) {
  for (const int rows : {1, 2, 40}) {
    expect_agreement(8, [&](Rig& rig) {
      const FeedForward op{.input = rig.input(rows, 64),
                           .dense = {rig.weight({512, 64}, {DType::bf16}, WeightUse::gate_up_by_neuron),
                                     rig.weight({64, 256}, {DType::bf16}, WeightUse::down_by_neuron)},
                           .output = rig.output(rows, 64),
                           .skipping = {1, 0.5F, 200}};
      std::vector<Floats> outputs;
      for (int step = 0; step < 4; ++step) {
        rig->copy(op.input.data, rig.input(rows, 64).data, bytes_of(op.input.type, rows * 64));
        rig->run_repeatable(rows, [&] { rig->feed_forward(op); });
        outputs.push_back(rig.get(op.output));
      }
      return join(outputs);
    });
  }
}

}  // namespace
}  // namespace hysparse::test
