#include <gtest/gtest.h>

#include "checkpoint/checkpoint.h"
#include "scheduler/passes.h"
#include "scheduler/step_budget.h"

namespace hysparse::test {
namespace {

TEST(Passes, ComputeAnEditItsReachAndTheTail) {
  const Plan plan = describe_model("hysparse2-80b").plan;
  std::vector<bool> known(100000, true);
  std::fill(known.begin() + 20000, known.begin() + 21600, false);
  const auto passes = plan_passes(plan, Prefill::demand, known, 99999, {});
  ASSERT_EQ(passes.size(), 2);
  EXPECT_EQ(passes[0].start(), 20000 - 1524);
  EXPECT_EQ(passes[0].goal.end, 21600);
  EXPECT_EQ(passes[0].layers[12].query, 21600) << "no row of the edit attends fully";
  EXPECT_EQ(passes[1].start(), 100000 - 1525 - 1524);
}

TEST(Passes, StartAtASnapshot) {
  const Plan plan = describe_model("hysparse2-80b").plan;
  std::vector<bool> known(50000, true);
  known.resize(50010);
  const auto passes = plan_passes(plan, Prefill::demand, known, 50009, std::vector{49000, 49990});
  ASSERT_EQ(passes.size(), 1);
  EXPECT_EQ(passes[0].start(), 49990);
}

TEST(StepBudget, SplitsTheTailWhileOthersDecode) {
  constexpr int32_t kEnd = 1 << 20;
  const Plan plan = describe_model("hysparse2-80b").plan;
  const Demand prompt = demand_of(plan, Prefill::demand, {0, 0, kEnd - 1, kEnd});
  const Demand decode = demand_of(plan, Prefill::demand, {9, 9, 9, 10});
  StepBudget budget(plan, Prefill::demand, 16384);
  EXPECT_EQ(budget.grant(std::vector<Claim>{{&prompt, 0, kEnd}}), std::vector{16384});
  const auto shared = [&](int32_t begin) {
    return budget.grant(std::vector<Claim>{{&prompt, begin, kEnd}, {&decode, 9, 10, true}});
  };
  const auto body = shared(0);
  const auto tail = shared(kEnd - 1525);
  EXPECT_EQ(body[1], 1);
  EXPECT_EQ(tail[1], 1);
  EXPECT_GT(tail[0], 0);
  EXPECT_LT(tail[0], body[0] / 20);
  budget.observe(1e-3);
  EXPECT_GT(shared(0)[0], body[0]) << "a quick step earns a larger one";
}

}  // namespace
}  // namespace hysparse::test
