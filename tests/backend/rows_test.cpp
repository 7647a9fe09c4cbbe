#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "support/rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_OPERATION_SUITE(RowOperations);

TEST_P(RowOperations, Embed) {
  for (const int hidden : {45, 256}) {
    for (const MatrixFormat format : all_formats_for(hidden)) {
      SCOPED_TRACE(concat(hidden, " ", format_name(format)));
      expect_agreement(1, [&](Rig& rig) {
        const Rows streams = rig.output(4, 3 * hidden, DType::f32);
        rig->embed({rig.weight({101, hidden}, format, WeightUse::table), rig.put<Token>({100, 0, 37, 37}),
                    1.5F, streams});
        return rig.get(streams);
      });
    }
  }
}

TEST_P(RowOperations, MoveColumns) {
  constexpr int kCols = 301;
  expect_agreement(1, [&](Rig& rig) {
    std::vector<int32_t> order(kCols);
    for (int col = 0; col < kCols; ++col) order[col] = col * 11 % kCols;
    const Rows gathered = rig.output(3, kCols);
    const Rows sums = rig.input(3, kCols, 1, DType::f32);
    rig->move_columns({rig.input(3, kCols), rig.put(order), gathered});
    rig->move_columns({.input = rig.input(3, kCols, 1, DType::f32), .output = sums, .accumulate = true});
    return join({rig.get(gathered), rig.get(sums)});
  });
}

TEST_P(RowOperations, MixNorm) {
  struct Case {
    int rows, count, hidden;
  };
  for (const Case shape :
       {Case{1, 1, 32}, {5, 3, 45}, {70, 4, 256}, {1, 4, 2048}, {300, 4, 2048}, {9, 1, 4096}, {3, 9, 48}}) {
    for (int variant = 0; variant < 4; ++variant) {
      SCOPED_TRACE(concat(shape.rows, "x", shape.count, "x", shape.hidden, " variant ", variant));
      expect_agreement(2, [&](Rig& rig) {
        const int width = shape.count * shape.hidden;
        const Rows shares = rig.input(shape.rows, shape.count, 1, DType::f32);
        MixNorm op{.streams = rig.input(shape.rows, width, 2, DType::f32),
                   .stream_count = shape.count,
                   .shares = shape.count > 1 ? shares.as<float>() : nullptr,
                   .norm_weight = rig.put(rig.normal(shape.hidden, 0.2F, 1)),
                   .epsilon = 0.01F,
                   .output = rig.output(shape.rows, shape.hidden)};
        if (variant > 0) op.update = rig.input(shape.rows, shape.hidden);
        if (variant == 2) op.update_norm = rig.put(rig.normal(shape.hidden, 0.2F, 1));
        if (variant == 1) op.unit = rig.output(shape.rows, shape.hidden);
        if (variant < 3 && shape.count > 1) {
          op.mix_weight =
              rig.put(rig.normal(int64_t{2} * shape.count * width, 1 / std::sqrt(static_cast<float>(width))));
          op.mix_bias = rig.put(rig.normal(int64_t{2} * shape.count));
        }
        rig->mix_norm(op);
        return join({rig.get(op.output), rig.get(op.streams), rig.get(shares),
                     op.unit ? rig.get(op.unit) : Floats()});
      });
    }
  }
}

TEST_P(RowOperations, ScaleColumns) {
  for (const int cols : {45, 2048}) {
    expect_agreement(1, [&](Rig& rig) {
      const Rows output = rig.output(7, cols);
      rig->scale_columns({rig.input(7, cols), rig.put(rig.normal(cols)), output});
      return rig.get(output);
    });
  }
}

TEST_P(RowOperations, AnglesAreExactFarOut) {
  const auto [actual, expected] = both([](Rig& rig) {
    std::vector<double> frequencies(19);
    for (size_t d = 0; d < frequencies.size(); ++d)
      frequencies[d] = std::pow(1e4, static_cast<double>(d) / -19);
    const Rows output = rig.output(6, 38, DType::f32);
    rig->angles({rig.put<int32_t>({0, 1, 2, 1048575, 1048576, 2000003}),
                 rig.put(frequencies),
                 1.25,
                 output,
                 {0.1, 16384}});
    return rig.get(output);
  });
  expect_close(actual, expected, 1e-6);
}

TEST_P(RowOperations, RotateStore) {
  struct Case {
    int heads, kv_heads, key_dim, value_dim, pairs;
  };
  for (const Case shape : {Case{6, 2, 64, 64, 8},
                           {64, 1, 256, 256, 32},
                           {4, 4, 192, 128, 0},
                           {8, 2, 128, 128, 64},
                           {3, 1, 10, 7, 3}}) {
    for (int variant = 0; variant < 4; ++variant) {
      SCOPED_TRACE(concat("head size ", shape.key_dim, " variant ", variant));
      const bool fp8 = variant == 3;
      const auto [actual, expected] = both([&](Rig& rig) {
        const Rows angles = shape.pairs > 0 ? rig.input(9, 2 * shape.pairs, 1, DType::f32) : Rows();
        const auto heads = [&](int rows, int count, int dim, const Rows& turn) {
          return Heads{rig.input(rows, count * dim), dim,
                       variant == 1 ? rig.put(rig.normal(dim, 0.2F, 1)) : nullptr, turn};
        };
        const DType type = fp8 ? DType::fp8 : rig.cache_type();
        const Rows keys = rig.input(12, shape.kv_heads * shape.key_dim, 1, type);
        const Rows values = rig.input(12, shape.kv_heads * shape.value_dim, 1, type);
        RotateStore op{.epsilon = 0.01F};
        if (variant != 3) {
          op.queries = heads(5, shape.heads, shape.key_dim, angles);
          op.query_output = variant == 2 ? rig.output(5, op.queries.input.cols) : op.queries.input;
        }
        if (variant != 2) {
          op.keys = heads(9, shape.kv_heads, shape.key_dim, angles);
          op.values = heads(9, shape.kv_heads, shape.value_dim, {});
          op.slots = rig.put<int32_t>({11, 0, kNoSlot, 4, 5, 6, 2, kNoSlot, 9});
          op.cache = {keys.data, values.data, type, shape.kv_heads, shape.key_dim, shape.value_dim, 12};
        }
        rig->rotate_store(op);
        return join({op.query_output ? rig.get(op.query_output) : Floats(), rig.get(keys), rig.get(values)});
      });
      // A value on the border between two FP8 numbers may round to either.
      expect_close(actual, expected, fp8 ? 0x1p-3 : tolerance(2));
    }
  }
}

}  // namespace
}  // namespace hysparse::test
