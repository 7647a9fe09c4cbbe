#include <array>
#include <fstream>
#include <numeric>

#include "base/fail.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/json.h"
#include "checkpoint/policy_file.h"
#include "engine/harness.h"
#include "engine/masked_model.h"

namespace hysparse::test {
namespace {

using SkippingProperties = testing::TestWithParam<Target>;
INSTANTIATE_TEST_SUITE_P(On, SkippingProperties, testing::ValuesIn(exact_targets()), target_name);

// `methods` has a bit for each of the five.
std::string random_policy(int methods, std::mt19937& random) {
  const auto one_of = [&](const std::vector<std::string>& choices) {
    return choices[random() % choices.size()];
  };
  const auto flag = [&] { return one_of({"true", "false"}); };
  std::string text = concat("warmup_tokens: ", between(random, 2, 9),
                            "\ncalibration: {bucket_size: ", between(random, 3, 40), "}\n");
  if ((methods & 1) != 0) {
    text += concat(
        one_of({"strategy: fixed\nmax_layers: 2\n", "min_layers: 1\n", "min_layers: 1\nmax_layers: 4\n"}),
        "exit_criteria: {mutual_information_gain: 0.2, last_tokens: ", between(random, 1, 6),
        ", check_every: ", between(random, 1, 2), ", decode: ", flag(), "}\n");
  }
  if ((methods & 2) != 0) {
    text += concat("attention: {first_tokens: ", between(random, 0, 3),
                   ", recent_tokens: ", between(random, 1, 9), ", ",
                   one_of({"entropy_threshold: 0.6", "entropy_threshold: 0.95, max_head_skip_ratio: 0.7",
                           "frozen_heads: {0: [1], 2: [0, 2]}"}),
                   "}\n");
  }
  const bool tiled = (methods & 16) != 0;
  if (tiled) {
    text += concat("selection:\n  prefill: {recent_tokens: 5, last_tokens: 7, ",
                   one_of({"max_tokens: 64", "share: 0.4173, min_tokens: 32, max_tokens: 128"}), "}\n");
  }
  if ((methods & 4) != 0) {
    text += concat(tiled ? "" : "selection:\n", "  anchors: ", one_of({"[0]", "[1]", "[0, 2]"}),
                   "\n  recent_tokens: 3\n");
    text += tiled ? "  pooled: true\n  max_tokens: 96\n"
                  : concat("  max_tokens: 11\n", one_of({"", "  heads: {2: [1, 1, 0], 3: [2, 0, 1]}\n"}),
                           one_of({"", "  share: 0.1873\n  min_tokens: 2\n",
                                   "  share: 0.1319\n  entropy_weight: 0.5\n"}));
  }
  if ((methods & 8) != 0) {
    text +=
        concat("ffn: {prefill: ", flag(), ", ",
               one_of({"activation_threshold: 0.3, max_neuron_skip_ratio: 0.4",
                       "top_k_share: 0.5, group_size: 16", "activation_threshold: [0.1, 0, 0.5, 0.2, 0.9]"}),
               "}\n");
  }
  return text;
}

TEST_P(SkippingProperties, AnyHistoryGivesTheMaskedModelsAnswer) {
  MaskedRun acted;
  int64_t reused = 0;
  for (int seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    const bool tiled = seed >= 24;
    const int methods = tiled ? 16 + std::array{0, 1, 2, 4, 7, 14}.at(seed - 24) : (seed + 8) % 16;
    const ScratchFolder folder;
    const Plan plan = describe_model(write_ordinary_config(folder, 5, seed % 3 == 0 ? 4 : 5)).plan;
    write_weights(folder.path(), plan, seed);
    const std::string text = random_policy(methods, random);
    SCOPED_TRACE(concat("seed ", seed, "\n", text));
    EngineOptions options = options_for(GetParam(), folder.path());
    options.chunk_size = between(random, 3, tiled ? 300 : 70);
    options.policy = write_file(folder.path() / "policy.yaml", text);
    if (seed % 5 == 0) options.trace = folder.path() / "trace.jsonl";
    const Policy policy = fit_policy(read_policy(options.policy).policy, plan, "");
    Engine engine(options);

    std::vector<std::vector<Token>> prompts{random_tokens(random, tiled ? 305 : 40),
                                            random_tokens(random, between(random, 1, 12))};
    for (int turn = 0; turn < 2; ++turn) {
      std::vector<Generation> generations;
      for (const std::vector<Token>& prompt : prompts) {
        Request request = greedy(prompt, 4);
        request.prompt_logprobs = turn == 1 && generations.empty();
        request.scored_tokens = 6;
        request.full_compute = seed % 7 == 0 && !generations.empty();
        generations.push_back(engine.submit(request));
      }
      for (size_t i = 0; i < prompts.size(); ++i) {
        Update result = generations[i].wait();
        const auto context = static_cast<int>(prompts[i].size() - result.prompt_logprobs.size());
        EXPECT_EQ(result.prompt_logprobs.size(), turn == 1 && i == 0 ? 6 : 0);
        for (const Token token : ids_of(result.tokens)) prompts[i].push_back(token);
        const bool in_full = result.usage.fallback == Fallback::requested;
        EXPECT_EQ(in_full, seed % 7 == 0 && i == 1 && (policy.skips() || seed % 5 == 0));
        const MaskedRun masked = run_masked(folder.path(), in_full ? Policy() : policy, prompts[i], context);
        result.tokens.insert(result.tokens.begin(), result.prompt_logprobs.begin(),
                             result.prompt_logprobs.end());
        for (size_t k = 0; k < result.tokens.size(); ++k)
          ASSERT_NEAR(result.tokens[k].logprob, masked.logprobs[context - 1 + k][result.tokens[k].id], 1e-3)
              << turn << i << k;
        acted = {{},
                 acted.left + masked.left,
                 acted.frozen + masked.frozen,
                 acted.unselected + masked.unselected,
                 acted.thinned + masked.thinned,
                 acted.outside_tile + masked.outside_tile};
        reused += result.usage.cached_tokens;
        for (const Token token : random_tokens(random, tiled ? 29 : 9)) prompts[i].push_back(token);
      }
    }
  }
  EXPECT_GT(std::min({acted.left, acted.frozen, acted.unselected, acted.thinned, acted.outside_tile}), 500);
  EXPECT_GT(reused, 500);
}

class SkippingService : public testing::Test {
 protected:
  Engine engine_with(const std::string& policy) {
    options.policy = write_file(folder.path() / "policy.yaml", policy);
    return Engine(options);
  }
  Update exact(const Request& request) const {
    return Engine({.model = options.model, .device = Device::reference, .random_weights = true})
        .submit(request)
        .wait();
  }
  Request ask(int length) { return greedy(random_tokens(random, length)); }

  ScratchFolder folder;
  std::mt19937 random{1};
  EngineOptions options{
      .model = write_ordinary_config(folder, 3, 3), .device = Device::reference, .random_weights = true};
};

TEST_F(SkippingService, APolicyThatSkipsNothingIsExact) {
  const Request request = ask(80);
  const Update expected = exact(request);
  for (const char* policy :
       {"", "version: 1", "{strategy: fixed, max_layers: 3}", "ffn: {activation_threshold: 0}",
        "exit_criteria: {mutual_information_gain: 0}"}) {
    const Update result = engine_with(policy).submit(request).wait();
    for (size_t i = 0; i < expected.tokens.size(); ++i)
      EXPECT_EQ(result.tokens[i].logprob, expected.tokens[i].logprob) << policy;
  }
}

TEST_F(SkippingService, FallsBackWhenConfidenceIsLow) {
  Engine engine = engine_with(
      "{min_layers: 1, warmup_tokens: 2, exit_criteria: {mutual_information_gain: 99}, fallback: "
      "{min_confidence: 0.999}}");
  const Request request = ask(120);
  const Update result = engine.submit(request).wait();
  EXPECT_EQ(result.usage.fallback, Fallback::low_confidence);
  expect_same(result, exact(request));
}

TEST_F(SkippingService, FallsBackOutsideTheRangeAndNoticesDrift) {
  const std::string skips = "strategy: fixed\nmax_layers: 1\nwarmup_tokens: 2\n";
  EXPECT_EQ(
      engine_with(skips + "fallback: {layer: 0, entropy: [0, 1]}").submit(ask(70)).wait().usage.fallback,
      Fallback::none);
  Engine engine = engine_with(skips + "fallback: {layer: 0, change: [50, 60]}");
  for (int count = 0; count < 8; ++count) {
    EXPECT_FALSE(engine.stats().skipping.drifting);
    const Request request = ask(66);
    const Update result = engine.submit(request).wait();
    EXPECT_EQ(result.usage.fallback, Fallback::out_of_range);
    if (count == 0) expect_same(result, exact(request));
  }
  EXPECT_TRUE(engine.stats().skipping.drifting);
  EXPECT_EQ(engine.stats().skipping.out_of_range_fallbacks, 8);
}

TEST_F(SkippingService, SharesOnlyEntriesOfTheSamePolicyThatNoLengthDecided) {
  options.cache_dir = folder.path() / "saved";
  const std::string policy =
      "{strategy: fixed, max_layers: 1, warmup_tokens: 2, exit_criteria: {last_tokens: 10}}";
  Request request = ask(200);
  const auto cached = [&](Engine&& engine) { return engine.submit(request).wait().usage.cached_tokens; };
  EXPECT_EQ(cached(engine_with("")), 0);
  EXPECT_EQ(cached(engine_with(policy)), 0);
  EXPECT_EQ(cached(engine_with("ffn: {top_k_share: 0.5}")), 0);
  request.prompt.resize(230, 1);
  EXPECT_EQ(cached(engine_with(policy)), 190);
  request.prompt.resize(100);
  EXPECT_EQ(cached(engine_with(policy)), 90);
  request.full_compute = true;
  EXPECT_EQ(cached(engine_with(policy)), 0);
}

TEST_F(SkippingService, CountsDepthsAndWritesATrace) {
  options.trace = folder.path() / "trace.jsonl";
  options.chunk_size = 50;
  Engine engine =
      engine_with("{strategy: fixed, max_layers: 1, warmup_tokens: 5, exit_criteria: {last_tokens: 5}}");
  engine.submit(greedy(random_tokens(random, 50), 1)).wait();
  EXPECT_EQ(engine.stats().skipping.depths, (std::vector<int64_t>{0, 40, 0, 10}));
  std::ifstream trace(options.trace);
  std::vector<double> rates;
  for (std::string line; std::getline(trace, line);) {
    const Json layer = Json::parse(line, "the trace");
    rates.push_back(layer["skip_rate"].number());
    EXPECT_NEAR(layer["entropy"].number(), 0.7, 0.3);
    EXPECT_NEAR(layer["exit_confidence"].number(), 0.7, 0.3);
  }
  EXPECT_EQ(rates, (std::vector{0.0, 0.8, 0.0}));
}

TEST_F(SkippingService, EasyTokensTakeFewerExperts) {
  options.model = write_small_hysparse2(folder);
  options.trace = folder.path() / "trace.jsonl";
  const Request request = ask(20);
  const Update result = engine_with("ffn: {expert_mass: 0.4}").submit(request).wait();
  const Update expected = exact(request);
  EXPECT_EQ(result.tokens[0].logprob, expected.tokens[0].logprob);
  EXPECT_NE(result.tokens[1].logprob, expected.tokens[1].logprob);
  std::string last;
  std::ifstream trace(options.trace);
  for (std::string line; std::getline(trace, line);) last = line;
  EXPECT_EQ(Json::parse(last, "the trace")["skipped_experts"].number(), 0.5);
}

}  // namespace
}  // namespace hysparse::test
