// A decode step on the GPU does its rotation within the launch of attention.
#include "base/fail.h"
#include "support/attention_rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_GPU_SUITE(GpuDecoding);

TEST_P(GpuDecoding, RotationThenAttention) {
  for (const HeadShape& shape :
       {HeadShape{6, 2, 64, 64}, {8, 2, 128, 128}, {20, 2, 192, 128}, {16, 1, 256, 256}}) {
    for (int variant = 0; variant < 6; ++variant) {
      SCOPED_TRACE(concat("heads of ", shape.key_dim, ", variant ", variant));
      const bool fp8 = variant % 3 == 1;
      const int window = variant == 2 ? 128 : variant == 4 ? 300 : 0;
      const auto [actual, expected] = both([&](Rig& rig) {
        AttentionRig made(rig, shape, {{variant == 0 ? 3700 : 1025, 1}, {1, 1}, {130, 1}}, fp8, window);
        Attend& op = made.op;
        const Rows angles = rig.input(3, shape.key_dim / (variant % 2 == 0 ? 1 : 4), 0.7F, DType::f32);
        const auto weight = [&](int dim) {
          return variant < 3 ? rig.put(rig.normal(dim, 0.2F, 1)) : nullptr;
        };
        RotateStore rotation{.epsilon = 0.01F};
        if (variant != 3) {
          rotation.queries = {op.queries, shape.key_dim, weight(shape.key_dim), angles};
          rotation.query_output = op.queries;
        }
        if (variant != 5) {
          rotation.keys = {rig.input(3, shape.kv_heads * shape.key_dim), shape.key_dim, weight(shape.key_dim),
                           angles};
          rotation.values = {rig.input(3, shape.kv_heads * shape.value_dim), shape.value_dim,
                             weight(shape.value_dim)};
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
        const Rows keys{op.cache.keys, op.cache.type, static_cast<int>(op.cache.slots),
                        shape.kv_heads * shape.key_dim};
        return join({rig.get(op.output), rig.get(op.queries), rig.get(keys.slice(made.slots[0].back(), 1))});
      });
      // A value on the border between two FP8 numbers may round to either.
      expect_close(actual, expected, fp8 ? 0x1p-3 : tolerance(16));
    }
  }
}

}  // namespace
}  // namespace hysparse::test
