#include <algorithm>
#include <array>
#include <cmath>

#include "base/fail.h"
#include "base/sparsity.h"
#include "support/rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_OPERATION_SUITE(SparseWeights);
HYSPARSE_GPU_SUITE(LargeSparseWeights);

struct SparseKind {
  Sparsity sparsity;
  MatrixFormat values;
  double zeros = 0.5;
};

std::string name_of(const SparseKind& kind) {
  return concat("pattern ", static_cast<int>(kind.sparsity), " ", name_of(kind.values.type), "/",
                kind.values.group, " with ", kind.zeros, " zeros");
}

constexpr std::array kSparseKinds{SparseKind{Sparsity::two_of_four, {DType::bf16}},
                                  SparseKind{Sparsity::two_of_four, {DType::int4, 64}},
                                  SparseKind{Sparsity::two_of_four, {DType::int4, 32}},
                                  SparseKind{Sparsity::four_of_eight, {DType::bf16}},
                                  SparseKind{Sparsity::four_of_eight, {DType::int4, 64}},
                                  SparseKind{Sparsity::blocks, {DType::bf16}, 0.1},
                                  SparseKind{Sparsity::blocks, {DType::int4, 32}, 0.7},
                                  SparseKind{Sparsity::blocks, {DType::bf16}, 0.99}};

// Dense if its shape allows no pattern. Some columns are zero throughout, so that windows fall short of
// weights.
std::unique_ptr<Weight> sparse_weight(Rig& rig, MatrixShape shape, SparseKind kind,
                                      WeightUse use = WeightUse::product) {
  const float deviation = 1 / std::sqrt(static_cast<float>(shape.cols));
  Floats values(shape.elements());
  const uint64_t seed = rig.random()();
  for (int64_t at = 0; at < shape.elements(); ++at)
    values[at] = at % shape.cols % 29 < 7 ? 0 : 5 * deviation * (random_unit(seed, at) - 0.5F);
  const Matrix dense = encode_matrix(values, shape, {});
  if (!can_be_sparse(shape)) return rig->prepare(convert_matrix(dense, {DType::bf16}), use);
  if (kind.values.quantized() && shape.cols % kind.values.group != 0) kind.values.group = shape.cols;
  const MatrixFormat format = sparse_format(kind.values, kind.sparsity, shape.cols, kind.zeros);
  return rig->prepare(prune_matrix(dense, format, Floats(shape.cols, 1)), use);
}

// With a bias, with fewer rows and f32 outputs, and beside a dense product.
Floats sparse_linear(Rig& rig, int rows, MatrixShape shape, const SparseKind& kind) {
  const std::array weights{sparse_weight(rig, shape, kind), sparse_weight(rig, {8, shape.cols}, kind)};
  const std::array products{
      Product{weights[0].get(), rig.put(rig.normal(shape.rows)), rig.output(rows, shape.rows)},
      Product{rig.weight({4, shape.cols}, {DType::bf16}), nullptr, rig.output(rows, 4)},
      Product{weights[1].get(), nullptr, rig.output((rows + 1) / 2, 8, DType::f32)}};
  rig->linear({rig.input(rows, shape.cols), products});
  return join({rig.get(products[0].output), rig.get(products[1].output), rig.get(products[2].output)});
}

TEST_P(SparseWeights, AgreeWithTheirZerosInPlace) {
  for (const auto& [rows, shape] : {std::pair{1, MatrixShape{100, 576}},
                                    {3, {36, 96}},
                                    {13, {32, 320}},
                                    {20, {4, 32}},
                                    {40, {36, 160}},
                                    {67, {20, 128}}}) {
    for (const SparseKind& kind : kSparseKinds) {
      SCOPED_TRACE(concat(rows, "x", shape.rows, "x", shape.cols, " ", name_of(kind)));
      expect_agreement(3, [&](Rig& rig) { return sparse_linear(rig, rows, shape, kind); });
    }
  }
}

// A row of the identity picks out one column, so any weight in the wrong place shows as itself.
TEST_P(SparseWeights, EveryWeightIsInItsPlace) {
  constexpr int kCols = 64;
  Floats identity(size_t{kCols} * kCols);
  for (size_t at = 0; at < identity.size(); at += kCols + 1) identity[at] = 1;
  for (const int batch : {1, 16, kCols}) {
    for (const SparseKind& kind : kSparseKinds) {
      if (kind.values.quantized()) continue;
      const auto [actual, expected] = both([&](Rig& rig) {
        const auto weight = sparse_weight(rig, {32, kCols}, kind);
        const Rows input = rig.rows(identity, kCols, rig.activation_type());
        const Rows output = rig.output(kCols, 32);
        for (int first = 0; first < kCols; first += batch)
          rig->linear({input.slice(first, batch),
                       std::array{Product{weight.get(), nullptr, output.slice(first, batch)}}});
        return rig.get(output);
      });
      const auto at = std::ranges::mismatch(actual, expected).in1 - actual.begin();
      EXPECT_EQ(at, std::ssize(actual)) << name_of(kind) << ", " << batch << " rows: the weight in row "
                                        << at % 32 << ", column " << at / 32 << " is wrong";
    }
  }
}

// A product that multiplied by the zeros would give NaN.
TEST_P(SparseWeights, ZerosAreSkipped) {
  constexpr int kCols = 64;
  constexpr int kPrunedColumn = 4;
  Rig rig(backend(), backend().traits());
  for (const SparseKind& kind : kSparseKinds) {
    if (kind.zeros < 0.5) continue;
    const MatrixFormat format = sparse_format(kind.values, kind.sparsity, kCols, kind.zeros);
    Floats energies(kCols, 1);
    std::fill_n(energies.begin() + kPrunedColumn, cells_of(format, kCols).side, 0);
    const auto weight = rig->prepare(prune_matrix(random_matrix({32, kCols}, {}, 1, 1), format, energies),
                                     WeightUse::product);
    for (const int rows : {1, 8}) {
      Floats inputs = rig.normal(int64_t{rows} * kCols);
      inputs[kPrunedColumn] = NAN;
      const Rows output = rig.output(rows, 32);
      rig->linear({rig.rows(inputs, kCols, rig.activation_type()),
                   std::array{Product{weight.get(), nullptr, output}}});
      EXPECT_TRUE(std::ranges::all_of(rig.get(output), [](float value) { return std::isfinite(value); }))
          << name_of(kind) << ", " << rows << " rows";
    }
  }
}

Floats sparse_ffn(Rig& rig, int rows, int hidden, int width, const SparseKind& kind, bool routed) {
  const auto gate_up = sparse_weight(rig, {2 * width, hidden}, kind, WeightUse::gate_up);
  const auto down = sparse_weight(rig, {hidden, width}, kind);
  FeedForward op{.input = rig.input(rows, hidden),
                 .activation = routed ? Activation::silu : Activation::gelu_tanh,
                 .dense = {gate_up.get(), down.get()},
                 .output = rig.output(rows, hidden)};
  if (routed) {
    op.experts = {rig.weight({16, hidden, 2}, {DType::bf16}, WeightUse::gate_up),
                  rig.weight({hidden, 8, 2}, {DType::bf16})};
    op.chosen = 1;
    op.chosen_experts = rig.put(std::vector<int32_t>(rows, 1));
    op.chosen_weights = rig.put(rig.normal(rows));
  }
  rig->feed_forward(op);
  return rig.get(op.output);
}

TEST_P(SparseWeights, FeedForward) {
  // Where a size is no multiple of 32, only one of the two matrices is sparse.
  for (const auto& [rows, hidden, width] :
       {std::array{1, 64, 128}, {2, 64, 40}, {7, 48, 64}, {21, 64, 64}, {18, 32, 44}}) {
    for (const SparseKind& kind : kSparseKinds) {
      SCOPED_TRACE(concat(rows, "x", hidden, "x", width, " ", name_of(kind)));
      expect_agreement(8,
                       [&](Rig& rig) { return sparse_ffn(rig, rows, hidden, width, kind, rows % 3 != 0); });
    }
  }
}

// Long enough for every ring to wrap, and with more items than the GPU has multiprocessors.
TEST_P(LargeSparseWeights, AgreeWithTheirZerosInPlace) {
  for (const auto& [rows, shape] : {std::pair{1, MatrixShape{64, 16448}},
                                    {7, {36, 8256}},
                                    {1, {8704, 64}},
                                    {300, {260, 448}},
                                    {24000, {4, 192}}}) {
    for (const SparseKind& kind : kSparseKinds) {
      SCOPED_TRACE(concat(rows, "x", shape.rows, "x", shape.cols, " ", name_of(kind)));
      expect_agreement(3, [&](Rig& rig) { return sparse_linear(rig, rows, shape, kind); });
    }
  }
}

}  // namespace
}  // namespace hysparse::test
