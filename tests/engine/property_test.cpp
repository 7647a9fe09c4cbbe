// Whatever happened before a request and beside it, it gets what a cold run of `reference` gives.
#include <algorithm>
#include <map>
#include <tuple>

#include "cache/extents.h"
#include "checkpoint/checkpoint.h"
#include "engine/harness.h"
#include "plan/cost.h"

namespace hysparse::test {
namespace {

using Properties = testing::TestWithParam<Target>;
INSTANTIATE_TEST_SUITE_P(On, Properties, testing::ValuesIn(exact_targets()), target_name);

// Changes a conversation as agents do.
void mutate(std::vector<Token>& tokens, const std::vector<Token>& other, std::mt19937& random) {
  const auto somewhere = [&] {
    return tokens.begin() + between(random, 0, static_cast<int>(tokens.size()) - 1);
  };
  const std::vector<Token> fresh = random_tokens(random, between(random, 1, 25));
  switch (between(random, 0, 6)) {
    case 0: tokens.insert(tokens.end(), fresh.begin(), fresh.end()); break;
    case 1: tokens.insert(somewhere(), fresh.begin(), fresh.end()); break;
    case 2: *somewhere() = fresh.front(); break;
    case 3: tokens.erase(tokens.begin(), std::min(somewhere(), somewhere())); break;
    case 4: tokens.erase(std::max(somewhere(), somewhere()) + 1, tokens.end()); break;
    case 5: tokens.insert(somewhere(), other.begin() + std::ssize(other) / 3, other.end()); break;
    default: break;
  }
  tokens.resize(std::min<size_t>(tokens.size(), 170));
}

TEST_P(Properties, AnyHistoryGivesAColdRunsAnswer) {
  // Every back end is asked the same.
  static std::map<std::tuple<int, int, size_t>, Update> cold_answers;
  int64_t reused = 0;
  int64_t reused_after_edits = 0;
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ScratchFolder folder;
    const Plan plan =
        describe_model(seed % 6 == 0 ? write_small_hysparse2(folder) : write_random_config(folder, random))
            .plan;
    write_weights(folder.path(), plan, seed);
    Engine cold(
        {.model = folder.path(), .device = Device::reference, .prefill = Prefill::all, .reuse = Reuse::off});

    EngineOptions options = options_for(GetParam(), folder.path());
    options.prefill = seed % 4 == 3 ? static_cast<Prefill>(between(random, 1, 2)) : Prefill::demand;
    options.chunk_size = between(random, 3, 90);
    // So little that contexts are evicted.
    if (seed % 2 == 1)
      options.memory_bytes = kPageSlots * (5 * growing_entry_bytes(plan, DType::f32) +
                                           9 * window_entry_bytes(plan, DType::f32) + 20);
    if (seed % 3 == 0) options.cache_dir = folder.path() / "saved";
    auto engine = std::make_unique<Engine>(options);

    std::vector<std::vector<Token>> conversations{random_tokens(random, 120), random_tokens(random, 70)};
    for (int turn = 0; turn < 7; ++turn) {
      SCOPED_TRACE(turn);
      if (turn == 4 && seed % 3 == 0) {
        engine.reset();
        engine = std::make_unique<Engine>(options);
      }
      if (random() % 6 == 0) conversations[1] = conversations[0];
      std::vector<Request> requests;
      std::vector<Generation> generations;
      for (size_t i = 0; i < conversations.size(); ++i) {
        mutate(conversations[i], conversations[1 - i], random);
        requests.push_back(greedy(conversations[i], between(random, 1, 4)));
        requests.back().prompt_logprobs = random() % 8 == 0;
        // Dropping a generation cancels it, here after its first step.
        if (random() % 5 == 0) engine->submit(requests.back()).next();
        generations.push_back(engine->submit(requests.back()));
      }
      for (size_t i = 0; i < conversations.size(); ++i) {
        const Update result = generations[i].wait();
        const auto [answer, is_new] = cold_answers.try_emplace({seed, turn, i});
        if (is_new) answer->second = cold.submit(requests[i]).wait();
        expect_same(result, answer->second);
        (engine->info().reuse == Reuse::full ? reused_after_edits : reused) += result.usage.cached_tokens;
        for (const Token token : ids_of(result.tokens)) conversations[i].push_back(token);
      }
    }
  }
  EXPECT_GT(reused, 1000);
  EXPECT_GT(reused_after_edits, 1000);
}

TEST_P(Properties, TiesBetweenBlocksOfARepeatedLineGoTheSameWayWarmAndCold) {
  EngineOptions options = options_for(GetParam(), "tests/data/cases/hysparse2-blocks");
  Engine warm(options);
  options.reuse = Reuse::off;
  options.chunk_size = 37;
  Engine cold(options);
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::vector<Token> line = random_tokens(random, seed % 2 == 0 ? 47 : 32);
    Request request{.max_tokens = 8, .ignore_eos = true, .top_logprobs = 3};
    while (request.prompt.size() < 350) request.prompt.insert(request.prompt.end(), line.begin(), line.end());
    warm.submit(request).wait();
    request.prompt.insert(request.prompt.begin() + 50, {1, 2, 3});
    expect_same(warm.submit(request).wait(), cold.submit(request).wait());
  }
}

}  // namespace
}  // namespace hysparse::test
