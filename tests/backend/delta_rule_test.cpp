#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "support/rig.h"

namespace hysparse::test {
namespace {

// Each list is a scan's stops. Their rows lie in any order, and the last ones want no output.
Floats run_delta_rule(Rig& rig, const DeltaRulePlan& shape, const std::vector<std::vector<int32_t>>& ends) {
  std::vector<Scan> scans;
  int32_t rows = 0;
  int32_t slots = static_cast<int32_t>(ends.size());
  for (const std::vector<int32_t>& own : ends) {
    std::vector<Stop> stops;
    for (const int32_t end : own) stops.push_back({end, slots++});
    const auto index = static_cast<int32_t>(scans.size());
    scans.push_back(
        {rows, own.back(), index == 1 ? kNoSlot : index, static_cast<int32_t>(own.size()), rig.put(stops)});
    rows += own.back();
  }
  std::vector<int32_t> order(rows);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, rig.random());
  const auto elements = static_cast<int>(shape.state_elements());
  // The convolution's earlier inputs were activations once.
  Floats states = rig.get(rig.input(static_cast<int>(ends.size()), elements, 0.5F));
  states.resize(int64_t{slots} * elements, NAN);
  const Rows stored = rig.rows(states, elements, DType::f32);
  const int outputs = rows - rows / 4;
  const DeltaRule op{.shape = shape,
                     .scans = {rig.put(scans), scans, rig.put(order)},
                     .states = {stored.as<float>(), elements},
                     .inputs = rig.input(rows, shape.channels()),
                     .rates = rig.input(rows, 2 * shape.value_heads, 2, DType::f32),
                     .convolution = rig.put(rig.normal(int64_t{shape.taps} * shape.channels(), 0.7F)),
                     .log_rates = rig.put(rig.normal(shape.value_heads, 3, -2.5F)),
                     .step_biases = rig.put(rig.normal(shape.value_heads)),
                     .norm = rig.put(rig.normal(shape.value_dim, 0.2F, 1)),
                     .epsilon = 1e-3F,
                     .gates = rig.input(outputs, shape.value_width()),
                     .output = rig.output(outputs, shape.value_width())};
  rig->delta_rule(op);
  return join({rig.get(op.output), rig.get(stored)});
}

HYSPARSE_OPERATION_SUITE(DeltaRules);

TEST_P(DeltaRules, OfAnyShape) {
  for (const DeltaRulePlan shape : {DeltaRulePlan{1, 1, 5, 3, 1}, {2, 6, 16, 40, 4}, {1, 2, 100, 33, 8}}) {
    SCOPED_TRACE(concat(shape.key_dim, "x", shape.value_dim));
    expect_agreement(8, [&](Rig& rig) { return run_delta_rule(rig, shape, {{1, 2, 30}, {9}, {1, 2}, {1}}); });
  }
}

TEST_P(DeltaRules, InChunksThatStopsCut) {
  expect_agreement(24, [&](Rig& rig) {
    return run_delta_rule(rig, {1, 2, 128, 128, 4}, {{1, 16, 17, 147}, {64, 70}, {9}, {8}, {1, 2}});
  });
}

HYSPARSE_GPU_SUITE(GpuDeltaRules);

// Among so many, some head's output nearly cancels, and its norm magnifies the errors.
TEST_P(GpuDeltaRules, OverManyChunksAndHeads) {
  expect_agreement(64, [&](Rig& rig) {
    return run_delta_rule(rig, {3, 9, 128, 128, 4}, {{640, 1000}, {128}});
  });
}

}  // namespace
}  // namespace hysparse::test
