// Operations in the order of a decode step, where the GPU does a norm or a rotation within the next one's launch.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/fail.h"
#include "support/attention_rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_GPU_SUITE(GpuDecoding);

MixNorm norm_of(Rig& rig, int rows, int hidden, bool updates) {
  return {.streams = rig.input(rows, hidden, 30, DType::f32),
          .update = updates ? rig.input(rows, hidden, 10) : Rows(),
          .norm_weight = rig.put(rig.normal(hidden, 0.2F, 1)),
          .epsilon = 0.01F,
          .output = rig.output(rows, hidden),
          .unit = rig.output(rows, hidden)};
}

TEST_P(GpuDecoding, NormThenProducts) {
  for (const auto& [rows, hidden, out] : {std::array{1, 4608, 70}, {2, 256, 9000}, {2, 72, 40}, {3, 256, 40}}) {
    const std::vector<MatrixFormat> formats = all_formats_for(hidden);
    for (size_t index = 0; index < formats.size(); index += out > 1000 ? 5 : 1) {
      SCOPED_TRACE(concat(rows, "x", hidden, " ", format_name(formats[index])));
      expect_agreement(6, [&](Rig& rig) {
        const MixNorm norm = norm_of(rig, rows, hidden, index % 2 == 0);
        const std::array products{
            Product{rig.weight({out, hidden}, formats[index]), rig.put(rig.normal(out)), rig.output(rows, out)},
            Product{rig.weight({33, hidden}, formats[(index + 7) % formats.size()]), nullptr,
                    rig.output(1, 33, DType::f32)}};
        for (int repeat = 0; repeat < 2; ++repeat) {
          rig->mix_norm(norm);
          rig->linear({norm.output, products});
        }
        Floats streams = rig.get(norm.streams);
        for (float& value : streams) value /= 30;
        return join({rig.get(products[0].output), rig.get(products[1].output), rig.get(norm.output),
                     rig.get(norm.unit), streams});
      });
    }
  }
}

TEST_P(GpuDecoding, AProductMayOverwriteTheStreamsOfItsNorm) {
  expect_agreement(6, [&](Rig& rig) {
    const MixNorm norm = norm_of(rig, 1, 512, true);
    const std::array products{Product{rig.weight({512, 512}, {DType::bf16}), nullptr, norm.streams}};
    rig->mix_norm(norm);
    rig->linear({norm.output, products});
    return rig.get(norm.streams);
  });
}

TEST_P(GpuDecoding, RotationThenAttention) {
  for (const HeadShape& shape : {HeadShape{6, 2, 64, 64}, {8, 2, 128, 128}, {20, 2, 192, 128}, {16, 1, 256, 256}}) {
    for (int variant = 0; variant < 6; ++variant) {
      SCOPED_TRACE(concat("heads of ", shape.key_dim, ", variant ", variant));
      const bool fp8 = variant % 3 == 1;
      const int window = variant == 2 ? 128 : variant == 4 ? 300 : 0;
      const auto [actual, expected] = both([&](Rig& rig) {
        AttentionRig made(rig, shape, {{variant == 0 ? 3700 : 1025, 1}, {1, 1}, {130, 1}}, fp8, window);
        Attend& op = made.op;
        const Rows angles = rig.input(3, shape.key_dim / (variant % 2 == 0 ? 1 : 4), 0.7F, DType::f32);
        const auto weight = [&](int dim) { return variant < 3 ? rig.put(rig.normal(dim, 0.2F, 1)) : nullptr; };
        RotateStore rotation{.epsilon = 0.01F};
        if (variant != 3) {
          rotation.queries = {op.queries, shape.key_dim, weight(shape.key_dim), angles};
          rotation.query_output = op.queries;
        }
        if (variant != 5) {
          rotation.keys = {rig.input(3, shape.kv_heads * shape.key_dim), shape.key_dim, weight(shape.key_dim), angles};
          rotation.values = {rig.input(3, shape.kv_heads * shape.value_dim), shape.value_dim, weight(shape.value_dim)};
          rotation.slots = rig.put<int32_t>({made.slots[0].back(), made.slots[1].back(), kNoSlot});
          rotation.cache = op.cache;
        }
        if (window > 0) {
          op.sinks = rig.put(rig.normal(shape.heads, 2));
          op.gates = rig.input(3, fp8 ? op.output.cols : shape.heads);
          op.accumulate = true;
          op.output = rig.input(3, op.output.cols);
        }
        rig->rotate_store(rotation);
        rig->attend(op);
        const Rows keys{op.cache.keys, op.cache.type, static_cast<int>(op.cache.slots), shape.kv_heads * shape.key_dim};
        return join({rig.get(op.output), rig.get(op.queries), rig.get(keys.slice(made.slots[0].back(), 1))});
      });
      // A value on the border between two FP8 numbers may round to either.
      expect_close(actual, expected, fp8 ? 0x1p-3 : tolerance(16));
    }
  }
}

}  // namespace
}  // namespace hysparse::test
