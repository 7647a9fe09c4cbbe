// An entry of a sparse prefill depends on the rest of its tile, so no way of reusing it may cut one.
#include <array>

#include "base/fail.h"
#include "checkpoint/checkpoint.h"
#include "engine/harness.h"
#include "engine/stepped.h"

namespace hysparse::test {
namespace {

using SparsePrefillProperties = testing::TestWithParam<Target>;
INSTANTIATE_TEST_SUITE_P(On, SparsePrefillProperties, testing::ValuesIn(exact_targets()), target_name);

constexpr const char* kTiles = "prefill: {share: 0.3791, min_tokens: 32, recent_tokens: 9, last_tokens: 5}";

// Biases leave three tokens to choose from, so that guesses are often right.
Request guessable(std::vector<Token> prompt) {
  Request request = greedy(std::move(prompt), 9);
  request.sampling.logit_bias = {{1, 30}, {2, 30}, {3, 30}};
  return request;
}

TEST_P(SparsePrefillProperties, ReuseSplicesRepairsAndGuessesChangeNoAnswer) {
  static std::map<std::pair<int, int>, Update> cold_answers;
  Usage total;
  for (int seed = 0; seed < 3; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ScratchFolder folder;
    const bool hybrid = seed == 2;
    if (!hybrid)
      write_weights(folder.path(), describe_model(write_ordinary_config(folder, 3, 3 - seed)).plan, seed);
    EngineOptions options =
        options_for(GetParam(), hybrid ? "tests/data/families/qwen3.5" : folder.path().string());
    options.policy =
        write_file(folder.path() / "policy.yaml",
                   concat("selection: {", kTiles,
                          hybrid ? "}" : ", anchors: [0], pooled: true, max_tokens: 64, recent_tokens: 7}"));
    const auto cold = [&](const Request& request, const std::string& policy) {
      return Engine({.model = options.model,
                     .device = Device::reference,
                     .speculation = Speculation::off,
                     .policy = policy})
          .submit(request)
          .wait();
    };
    options.chunk_size = between(random, 1, 200);
    options.cache_dir = folder.path() / "saved";
    options.reuse = Reuse::splice;
    options.speculation = Speculation::always;
    Stepped stepped(options);

    std::vector<Token> prompt = random_tokens(random, 290);
    for (int turn = 0; turn < 4; ++turn) {
      SCOPED_TRACE(turn);
      // It grows, is edited within a tile, and is edited again after a restart.
      if (turn == 1) std::ranges::copy(random_tokens(random, 50), std::back_inserter(prompt));
      if (turn == 2) prompt.erase(prompt.begin() + 140, prompt.begin() + 143);
      if (turn == 3) {
        stepped.restart();
        std::ranges::copy(random_tokens(random, 57), prompt.end() - 57);
      }
      Request request = guessable(prompt);
      if (turn == 2) {
        total.spliced_tokens += stepped.finish(stepped.add(request)).usage.spliced_tokens;
        stepped.batch->start_repairing();
        while (stepped.batch->step()) continue;
      }
      const Update result = stepped.finish(stepped.add(request));
      Update& expected = cold_answers[{seed, turn}];
      if (expected.tokens.empty()) {
        expected = cold(request, options.policy);
        if (turn == 0) EXPECT_NE(expected.tokens[0].logprob, cold(request, "").tokens[0].logprob);
      }
      expect_same(result, expected);
      EXPECT_GE(result.usage.cached_tokens,
                (std::array{0, 256, 320, 256}.at(turn)) * (hybrid && turn == 3 ? 0 : 1));
      total.drafted_tokens += result.usage.drafted_tokens;
      total.accepted_tokens += result.usage.accepted_tokens;
    }
  }
  EXPECT_GT(total.spliced_tokens, 100);
  EXPECT_GT(total.accepted_tokens, 5);
  EXPECT_GT(total.drafted_tokens, total.accepted_tokens);
}

}  // namespace
}  // namespace hysparse::test
