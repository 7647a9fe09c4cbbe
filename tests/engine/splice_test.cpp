// Splicing is approximate, so these hold it to what must still be exact.
#include <array>
#include <thread>

#include "cache/extents.h"
#include "checkpoint/checkpoint.h"
#include "engine/harness.h"
#include "engine/stepped.h"
#include "plan/cost.h"

namespace hysparse::test {
namespace {

using SpliceProperties = testing::TestWithParam<Target>;
INSTANTIATE_TEST_SUITE_P(On, SpliceProperties, testing::ValuesIn(exact_targets()), target_name);

EngineOptions splicing(EngineOptions options, Repair repair = Repair::off) {
  options.reuse = Reuse::splice;
  options.splice_seam = 2;
  options.splice_tail = 5;
  options.repair = repair;
  return options;
}

Engine cold_engine(EngineOptions options) {
  options.reuse = Reuse::off;
  options.memory_bytes = 0;
  return Engine(options);
}

// Drops, inserts or replaces some tokens in one or two places, and adds some at the end.
void edit(std::vector<Token>& tokens, std::mt19937& random) {
  for (int count = between(random, 1, 2); count > 0; --count) {
    const auto place = tokens.begin() + between(random, 0, static_cast<int>(tokens.size()) - 21);
    const std::vector<Token> fresh = random_tokens(random, between(random, 0, 1) * between(random, 1, 12));
    tokens.insert(tokens.erase(place, place + between(random, fresh.empty() ? 1 : 0, 20)), fresh.begin(),
                  fresh.end());
  }
  for (const Token token : random_tokens(random, between(random, 1, 12))) tokens.push_back(token);
}

std::vector<Token> without(std::vector<Token> tokens, int first, int count) {
  tokens.erase(tokens.begin() + first, tokens.begin() + first + count);
  return tokens;
}

void await_repair(const Engine& engine) {
  while (engine.stats().awaiting_repair > 0 || engine.stats().running > 0)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

constexpr std::array kSplicedPolicies{
    "attention: {frozen_heads: {0: [0, 1], 1: [2]}, recent_tokens: 9}",
    "{strategy: fixed, max_layers: 2, warmup_tokens: 5, exit_criteria: {last_tokens: 3}}",
    "selection: {anchors: [0], max_tokens: 11, recent_tokens: 3}"};

// Ordinary models with and without windows or a policy, and HySparse's variants.
EngineOptions random_model(const Target& target, const ScratchFolder& folder, int seed,
                           std::mt19937& random) {
  const bool ordinary = seed % 4 != 3;
  const std::string config =
      ordinary ? write_ordinary_config(folder, 3, 3 - seed % 2) : write_random_config(folder, random);
  write_weights(folder.path(), describe_model(config).plan, seed);
  EngineOptions options = options_for(target, folder.path());
  options.chunk_size = between(random, 20, 90);
  if (seed % 4 == 2)
    options.policy = write_file(folder.path() / "policy.yaml", kSplicedPolicies.at(seed / 4 % 3));
  return options;
}

TEST_P(SpliceProperties, NoHistoryChangesAnExactRequestsResult) {
  int64_t spliced = 0;
  int64_t reused_exactly = 0;
  for (int seed = 0; seed < 16; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ScratchFolder folder;
    EngineOptions options = splicing(random_model(GetParam(), folder, seed, random), Repair::on);
    const Plan plan = describe_model(options.model).plan;
    // So little that contexts are evicted, requests pre-empted, and keys turned in place.
    if (seed % 5 < 2) {
      options.memory_bytes = kPageSlots * (6 * growing_entry_bytes(plan, DType::f32) +
                                           9 * window_entry_bytes(plan, DType::f32) + 20);
    }
    if (seed % 3 == 0) options.cache_dir = folder.path() / "saved";
    Engine cold = cold_engine(options);
    std::optional<Engine> engine(options);

    std::vector<Token> history = random_tokens(random, 150);
    for (int turn = 0; turn < 7; ++turn) {
      SCOPED_TRACE(turn);
      if (turn == 4 && seed % 3 == 0) engine.emplace(options);
      if (turn == 3 && seed % 8 == 1) await_repair(*engine);
      if (turn % 3 != 2) edit(history, random);
      std::array requests{greedy(history), greedy(history)};
      requests[1].full_compute = true;
      if (random() % 3 == 0) requests[1].prompt.resize(between(random, 1, static_cast<int>(history.size())));
      // Dropping a generation cancels it, here after its first step.
      if (random() % 4 == 0) engine->submit(requests[0]).next();
      std::vector<Generation> generations;
      for (int i = between(random, 0, 1); i >= 0; --i)
        generations.push_back(engine->submit(requests[generations.size()]));
      for (size_t i = 0; i < generations.size(); ++i) {
        const Update result = generations[i].wait();
        EXPECT_LE(result.usage.spliced_tokens, i == 0 ? result.usage.cached_tokens : 0);
        if (result.usage.spliced_tokens == 0) expect_same(result, cold.submit(requests[i]).wait());
        spliced += result.usage.spliced_tokens;
        reused_exactly += i == 1 ? result.usage.cached_tokens : 0;
        if (i == 0) history.push_back(result.tokens.front().id);
      }
    }
  }
  EXPECT_GT(spliced, 2000);
  EXPECT_GT(reused_exactly, 1000);
}

TEST_P(SpliceProperties, ARepairedContextEqualsAColdOne) {
  for (const int seed : {0, 1, 2, 6, 10}) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ScratchFolder folder;
    EngineOptions options = splicing(random_model(GetParam(), folder, seed, random), Repair::on);
    options.cache_dir = folder.path() / "saved";
    std::optional<Engine> engine(options);
    const std::vector<Token> history = random_tokens(random, 200);
    engine->submit(greedy(history)).wait();
    const Request request = greedy(without(history, 30, 25));
    ASSERT_GT(engine->submit(request).wait().usage.spliced_tokens, 100);
    await_repair(*engine);
    const Update repaired = engine->submit(request).wait();
    EXPECT_EQ(repaired.usage.spliced_tokens, 0);
    EXPECT_GE(repaired.usage.cached_tokens, 170);
    expect_same(repaired, cold_engine(options).submit(request).wait());
    engine.emplace(options);
    expect_same(engine->submit(request).wait(), repaired);
  }
}

// The first layer's entries depend only on their token and position, so there splicing loses nothing.
TEST_P(SpliceProperties, MovedKeysEqualThoseRotatedAtTheirNewPosition) {
  int64_t spliced = 0;
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ScratchFolder folder;
    const Plan plan = describe_model(write_ordinary_config(folder, 1 + seed % 2, 1)).plan;
    write_weights(folder.path(), plan, seed);
    EngineOptions options = splicing(options_for(GetParam(), folder.path()));
    if (seed % 3 == 1) options.rope_scaling = R"({"rope_type": "yarn", "factor": 4})";
    if (seed % 4 == 0) options.memory_bytes = 7 * kPageSlots * growing_entry_bytes(plan, DType::f32);
    if (seed % 4 == 2)
      options.policy =
          write_file(folder.path() / "policy.yaml", "attention: {frozen_heads: {0: [1]}, recent_tokens: 9}");
    if (seed % 3 == 2) options.cache_dir = folder.path() / "saved";
    Engine cold = cold_engine(options);
    std::optional<Engine> engine(options);
    std::vector<Token> history = random_tokens(random, 280);
    engine->submit(greedy(history)).wait();
    for (int turn = 0; turn < 3; ++turn) {
      SCOPED_TRACE(turn);
      if (!options.cache_dir.empty()) engine.emplace(options);
      edit(history, random);
      const Update result = engine->submit(greedy(history)).wait();
      expect_same(result, cold.submit(greedy(history)).wait());
      EXPECT_TRUE(turn > 0 || result.usage.cached_tokens > 200) << result.usage.cached_tokens;
      spliced += result.usage.spliced_tokens;
    }
  }
  EXPECT_GT(spliced, 3000);
}

TEST_P(SpliceProperties, EveryFamilySplicesAndIsRepaired) {
  int splicing_families = 0;
  for (const std::string& family : folders_in("tests/data/families")) {
    SCOPED_TRACE(family);
    std::mt19937 random(1);
    EngineOptions options = splicing(options_for(GetParam(), family));
    if (splicing_families % 2 == 1) options.kv_dtype = CachePrecision::fp8;
    Engine engine(options);
    // Those need snapshots to go on from, and have tests of their own.
    if (engine.info().reuse != Reuse::splice || !describe_model(family).plan.recurrent.empty()) continue;
    ++splicing_families;
    const std::vector<Token> history = random_tokens(random, 100);
    engine.submit(greedy(history, 1)).wait();
    Request request = greedy(without(history, 10, 20), 1);
    EXPECT_GE(engine.submit(request).wait().usage.spliced_tokens, 80 - 10 - 2 - 5 - 1);
    request.full_compute = true;
    const Update exact = engine.submit(request).wait();
    EXPECT_LE(exact.usage.cached_tokens, 11);
    if (options.kv_dtype != CachePrecision::fp8)
      expect_same(exact, cold_engine(options).submit(request).wait());
    request.full_compute = false;
    EXPECT_EQ(engine.submit(request).wait().usage.spliced_tokens, 0) << "exact entries replace spliced ones";
  }
  EXPECT_GE(splicing_families, 8);
}

class Splicing : public SmallModelTest {
 protected:
  Splicing() { options.model = write_ordinary_config(folder, 2, 2); }
  static Usage ask(Engine& engine, const std::vector<Token>& prompt, const std::string& salt = "") {
    return engine.submit({.prompt = prompt, .max_tokens = 1, .cache_salt = salt}).wait().usage;
  }

  std::vector<Token> history = tokens(400);
};

TEST_F(Splicing, ComputesOnlyNewTextTheSeamsAndTheTail) {
  Engine engine(splicing(options));
  ask(engine, history);
  std::vector<Token> edited = without(history, 200, 50);
  edited.insert(edited.begin() + 100, 7, (history[100] + history[99]) % kSmallVocabulary);
  EXPECT_EQ(ask(engine, edited, "another tenant").cached_tokens, 0);
  const Usage usage = ask(engine, edited);
  EXPECT_EQ(usage.prompt_tokens - usage.cached_tokens, 7 + 2 * 2 + 5);
  EXPECT_EQ(usage.cached_tokens - usage.spliced_tokens, 100);
  edited.push_back(1);
  EXPECT_EQ(ask(engine, edited).spliced_tokens, 257) << "all that follows the first splice is approximate";
  EXPECT_EQ(engine.stats().awaiting_repair, 0);
}

TEST_F(Splicing, IsOnlyMentionedUnlessAskedFor) {
  Engine engine(options);
  ask(engine, history);
  EXPECT_EQ(ask(engine, without(history, 300, 10)).cached_tokens, 300);
  ask(engine, {1});
  EXPECT_EQ(engine.stats().missed_splice, 0);
  EXPECT_EQ(ask(engine, without(history, 20, 10)).cached_tokens, 20);
  ask(engine, {1});
  EXPECT_EQ(engine.stats().missed_splice, 390 - 20 - options.splice_seam - options.splice_tail);
}

TEST_F(Splicing, LeavesExactReuseAlone) {
  options.model = write_small_hysparse2(folder);
  Engine engine(splicing(options));
  EXPECT_EQ(engine.info().reuse, Reuse::full);
  ask(engine, history);
  const Usage usage = ask(engine, without(history, 20, 10));
  EXPECT_GT(usage.cached_tokens, 350);
  EXPECT_EQ(usage.spliced_tokens, 0);
}

// Stepped by hand, so that a request arrives at a known point of the repair.
TEST_F(Splicing, ARequestInterruptsTheRepairAndKeepsItsProgress) {
  options.chunk_size = 64;
  Stepped engine(splicing(options, Repair::on));
  Batch& batch = *engine.batch;
  const auto steps_for = [&](const std::vector<Token>& prompt) {
    const auto channel = engine.add(greedy(prompt, 1));
    int steps = 0;
    while (batch.step()) ++steps;
    return std::pair{steps, engine.finish(channel).usage.spliced_tokens};
  };
  steps_for(history);
  const std::vector<Token> edited = without(history, 20, 10);
  steps_for(edited);
  int64_t spliced = 370;
  for (int round = 0; batch.could_repair(); ++round) {
    ASSERT_LT(round, 100);
    batch.start_repairing();
    for (int step = 0; step < 3; ++step) batch.step();
    EXPECT_EQ(batch.stats().running, 0);
    const auto [steps, left] = steps_for(edited);
    EXPECT_EQ(steps, 1);
    EXPECT_LT(left, spliced);
    spliced = left;
    EXPECT_TRUE(round > 0 || left > 0);
  }
  EXPECT_EQ(spliced, 0);
}

}  // namespace
}  // namespace hysparse::test
