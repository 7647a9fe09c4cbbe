#include <gtest/gtest.h>

#include "checkpoint/checkpoint.h"
#include "plan/cost.h"
#include "support/models.h"
#include "support/trace.h"

namespace hysparse::test {
namespace {

constexpr int32_t kMillion = 1 << 20;

std::set<int> range(int first, int end) {
  std::set<int> positions;
  for (int position = first; position < end; ++position) positions.insert(position);
  return positions;
}

TEST(Demand, EqualsATraceOfDependencies) {
  const ScratchFolder folder;
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Plan plan = describe_model(write_random_config(folder, random)).plan;
    Goal goal{.end = between(random, 1, 70)};
    goal.entries_from = seed % 3 == 0 ? 0 : between(random, 0, goal.end);
    goal.outputs_from = between(random, std::max(0, goal.end - 3), goal.end);
    goal.resume = between(random, 0, std::min(goal.entries_from, goal.outputs_from));
    const Demand demand = demand_of(plan, Prefill::demand, goal);
    const Trace trace = Tracer(plan, goal).trace;
    for (int layer = 0; layer < plan.layer_count(); ++layer) {
      EXPECT_EQ(trace.inputs[layer], range(demand.layers[layer].input, goal.end));
      EXPECT_EQ(trace.queries[layer], range(demand.layers[layer].query, goal.end));
    }
    for (size_t cache = 0; cache < plan.caches.size(); ++cache) {
      if (plan.caches[cache].grows()) continue;
      EXPECT_EQ(trace.entries[cache], range(demand.layers[plan.caches[cache].source].window, goal.end));
    }
  }
}

TEST(Demand, GivesThePapersShapeItsTail) {
  const Plan plan = describe_model("hysparse2-80b").plan;
  const Goal goal{0, 0, kMillion - 1, kMillion};
  for (int layer = 0; layer < 49; ++layer) {
    const auto rows = [&](Prefill schedule) {
      return kMillion - demand_of(plan, schedule, goal).layers[layer].query;
    };
    EXPECT_EQ(rows(Prefill::demand), layer < 12 ? kMillion : 1 + 127 * std::max(0, 24 - layer));
    EXPECT_EQ(rows(Prefill::exit), layer < 25 ? kMillion : 1);
    EXPECT_EQ(rows(Prefill::all), kMillion);
  }
}

TEST(Demand, OfKolibriIsATailFromItsLastCacheOn) {
  constexpr int32_t kLength = 100000;
  const Demand demand =
      demand_of(describe_model("kolibri-1.1").plan, Prefill::demand, {0, 0, kLength - 1, kLength});
  EXPECT_EQ(demand.layers[28].query, 0);
  EXPECT_EQ(kLength - demand.layers[29].query, 1 + 16 * 512) << "sixteen window layers lie above";
}

TEST(Reach, ExistsOnlyWhereEntriesAreLocal) {
  const auto reach = [](const std::string& model) { return entry_reach(describe_model(model).plan); };
  EXPECT_EQ(reach("hysparse2-80b"), 1524);
  EXPECT_EQ(reach("tests/data/cases/hysparse2"), 30);
  EXPECT_EQ(reach("hysparse-80b"), std::nullopt);
  EXPECT_EQ(reach("hybrid-swa-80b"), std::nullopt);
  EXPECT_EQ(reach("tests/data/cases/odd-gated"), std::nullopt) << "its full layers rotate";
  EXPECT_EQ(reach("tests/data/cases/hysparse2-no-window"), std::nullopt)
      << "a bridge starts above a full layer";
}

TEST(Cost, GivesThePapersFigures) {
  const auto cost = [](const std::string& model) {
    return cost_of(describe_model(model).plan, kMillion, DType::fp8,
                   [](const TensorSpec&) { return MatrixFormat{DType::bf16}; });
  };
  const Cost second = cost("hysparse2-80b");
  const Cost first = cost("hysparse-80b");
  const Cost hybrid = cost("hybrid-swa-80b");
  EXPECT_NEAR(second.cache_bytes, 2.69e9, 0.005e9);
  EXPECT_NEAR(first.cache_bytes, 6.72e9, 0.005e9);
  EXPECT_NEAR(hybrid.cache_bytes, 12.09e9, 0.005e9);
  EXPECT_NEAR(first.exit_flops / second.exit_flops, 2.92, 0.02 * 2.92);
  EXPECT_NEAR(hybrid.exit_flops / second.exit_flops, 5.02, 0.02 * 5.02);
  EXPECT_NEAR(second.demand_flops, 2.84e15, 0.03e15);
  EXPECT_NEAR(second.exit_flops, 41.7e15, 0.3e15);
}

}  // namespace
}  // namespace hysparse::test
