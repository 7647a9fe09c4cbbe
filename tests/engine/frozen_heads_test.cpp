// Frozen heads keep only a window, so contexts of several pages lose entries that others must do without.
#include <array>

#include "backend/views.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/policy_file.h"
#include "engine/harness.h"
#include "engine/masked_model.h"
#include "plan/cost.h"

namespace hysparse::test {
namespace {

using FrozenProperties = testing::TestWithParam<Target>;
INSTANTIATE_TEST_SUITE_P(On, FrozenProperties, testing::ValuesIn(exact_targets()), target_name);

constexpr std::array kFreezingPolicies{
    "attention: {frozen_heads: {0: [0, 1], 1: [2], 2: [0, 1, 2]}, recent_tokens: 9}",
    "{warmup_tokens: 70, attention: {entropy_threshold: 0.95, max_head_skip_ratio: 0.7, recent_tokens: 20}}",
    "{strategy: fixed, max_layers: 2, warmup_tokens: 5, exit_criteria: {last_tokens: 3},"
    " attention: {entropy_threshold: 0.9, first_tokens: 0, recent_tokens: 6}}",
    "{attention: {frozen_heads: {0: [1, 2], 2: [0]}, recent_tokens: 66},"
    " selection: {anchors: [1], max_tokens: 11, recent_tokens: 3}}"};

TEST_P(FrozenProperties, BranchesInLittleMemoryGiveTheMaskedModelsAnswer) {
  int64_t reused = 0;
  int64_t preemptions = 0;
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ScratchFolder folder;
    const Plan plan = describe_model(write_ordinary_config(folder, seed == 5 ? 4 : 3, 3)).plan;
    write_weights(folder.path(), plan, seed);
    EngineOptions options = options_for(GetParam(), folder.path());
    options.chunk_size = between(random, 20, 150);
    options.policy = write_file(folder.path() / "policy.yaml", kFreezingPolicies.at(seed % 4));
    if (seed < 4) options.memory_bytes = 6 * kPageSlots * growing_entry_bytes(plan, DType::f32);
    if (seed % 3 == 0) options.cache_dir = folder.path() / "saved";
    const Policy policy = fit_policy(read_policy(options.policy).policy, plan, "");
    std::optional<Engine> engine(options);

    std::vector<std::vector<Token>> prompts{random_tokens(random, 190), random_tokens(random, 125)};
    for (int turn = 0; turn < 3; ++turn) {
      if (turn == 2 && seed % 3 == 0) engine.emplace(options);
      if (turn == 1 && seed % 2 == 0) prompts[1] = prompts[0];
      std::vector<Generation> generations;
      for (std::vector<Token>& prompt : prompts) {
        prompt.resize(prompt.size() - between(random, 0, 1) * between(random, 1, turn == 1 ? 8 : 50));
        for (const Token token : random_tokens(random, between(random, 0, 12))) prompt.push_back(token);
        Request request = greedy(prompt, 5);
        request.full_compute = turn == 2 && seed % 2 == 1 && !generations.empty();
        generations.push_back(engine->submit(request));
      }
      for (size_t i = 0; i < prompts.size(); ++i) {
        const Update result = generations[i].wait();
        const auto context = static_cast<int>(prompts[i].size());
        for (const Token token : ids_of(result.tokens)) prompts[i].push_back(token);
        const bool in_full = result.usage.fallback == Fallback::requested;
        const MaskedRun masked = run_masked(folder.path(), in_full ? Policy() : policy, prompts[i], context);
        for (size_t k = 0; k < result.tokens.size(); ++k)
          ASSERT_NEAR(result.tokens[k].logprob, masked.logprobs[context - 1 + k][result.tokens[k].id], 1e-3)
              << turn << i << k;
        reused += result.usage.cached_tokens;
      }
    }
    preemptions += engine->stats().preemptions;
  }
  EXPECT_GT(reused, 2000);
  EXPECT_GT(preemptions, 0);
}

TEST(FrozenHeads, StopGrowingSoThatMoreContextsFit) {
  const ScratchFolder folder;
  std::mt19937 random(1);
  EngineOptions options{.model = write_ordinary_config(folder, 2, 2),
                        .device = Device::reference,
                        .random_weights = true,
                        .chunk_size = 64};
  const int64_t token_bytes = growing_entry_bytes(describe_model(options.model).plan, DType::f32);
  options.memory_bytes = 13 * kPageSlots * token_bytes;
  options.policy = write_file(folder.path() / "policy.yaml",
                              "attention: {frozen_heads: {0: [0, 1, 2], 1: [0, 2]}, recent_tokens: 8}");
  Engine engine(options);
  const auto ask = [&](const std::vector<Token>& prompt) {
    return engine.submit(greedy(prompt, 1)).wait().usage;
  };
  const std::vector<Token> first = random_tokens(random, 300);
  const int64_t bytes = ask(first).cache_bytes;
  // One head of six grows.
  EXPECT_EQ(ask(random_tokens(random, 400)).cache_bytes - bytes, 100 * token_bytes / 6);
  ask(random_tokens(random, 400));
  EXPECT_GT(1100, engine.info().cache_capacity);
  EXPECT_EQ(ask(first).cached_tokens, 300);
}

}  // namespace
}  // namespace hysparse::test
