// With guesses from the context or from a multi-token-prediction layer, requests get what they get without.
#include <fstream>
#include <numeric>

#include "base/fail.h"
#include "checkpoint/checkpoint.h"
#include "engine/channel.h"
#include "engine/harness.h"
#include "engine/prompt_lookup.h"
#include "scheduler/guess_budget.h"

namespace hysparse::test {
namespace {

using Speculating = testing::TestWithParam<Target>;
INSTANTIATE_TEST_SUITE_P(On, Speculating, testing::ValuesIn(exact_targets()), target_name);

Plan add_drafter(const std::string& config, int boundary) {
  std::string text;
  std::ifstream file(config);
  std::getline(file, text, '\0');
  boundary %= describe_model(config).plan.layer_count();
  text.insert(1, concat(R"("mtp_intermediate_size": 12, "mtp_boundary": )", boundary, ", "));
  return describe_model(write_file(config, text)).plan;
}

// Biases leave three tokens to choose from, so that a random drafter is often right.
Request easily_guessed(std::vector<Token> prompt, int64_t max_tokens) {
  Request request = greedy(std::move(prompt), max_tokens);
  request.sampling = {.temperature = 1.5, .logit_bias = {{1, 30}, {2, 30}, {3, 30}}, .seed = max_tokens};
  return request;
}

Request varied_request(std::vector<Token> prompt, std::mt19937& random) {
  Request request = easily_guessed(std::move(prompt), between(random, 1, 24));
  if (random() % 2 == 0) request.sampling.temperature = 0;
  if (random() % 2 == 0) {
    request.sampling.frequency_penalty = 0.7;
    request.sampling.presence_penalty = 0.5;
    request.sampling.repetition_penalty = 1.3;
  }
  if (random() % 4 == 0) request.stop_tokens = {3};
  request.prompt_logprobs = random() % 6 == 0;
  return request;
}

TEST_P(Speculating, ChangesNoAnswerAndLeavesNothingInTheCaches) {
  Usage total;
  for (int seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ScratchFolder folder;
    const std::string config =
        seed % 3 == 0 ? write_small_hysparse2(folder) : write_random_config(folder, random);
    const Plan plan = seed % 5 < 3 ? add_drafter(config, seed) : describe_model(config).plan;
    write_weights(folder.path(), plan, seed);
    Engine plain({.model = folder.path(),
                  .device = Device::reference,
                  .reuse = Reuse::off,
                  .speculation = Speculation::off});
    EngineOptions options = options_for(GetParam(), folder.path());
    options.chunk_size = seed % 2 == 0 ? 64 : between(random, 2, 5);
    options.cache_dir = folder.path() / "saved";
    options.speculation = Speculation::always;
    auto engine = std::make_unique<Engine>(options);

    // Each turn reuses the entries of the replies before it, the last from disk.
    std::vector<std::vector<Token>> conversations{random_tokens(random, 50), random_tokens(random, 1)};
    for (int turn = 0; turn < 3; ++turn) {
      if (turn == 2) {
        engine.reset();
        engine = std::make_unique<Engine>(options);
      }
      std::vector<Request> requests;
      std::vector<Generation> generations;
      for (const std::vector<Token>& tokens : conversations)
        generations.push_back(engine->submit(requests.emplace_back(varied_request(tokens, random))));
      for (size_t i = 0; i < conversations.size(); ++i) {
        const Update result = generations[i].wait();
        const Update expected = plain.submit(requests[i]).wait();
        expect_same(result, expected);
        EXPECT_EQ(result.usage.cache_bytes, expected.usage.cache_bytes);
        EXPECT_EQ(expected.usage.drafted_tokens, 0);
        total.drafted_tokens += result.usage.drafted_tokens;
        total.accepted_tokens += result.usage.accepted_tokens;
        total.cached_tokens += result.usage.cached_tokens;
        for (const Token token : ids_of(result.tokens)) conversations[i].push_back(token);
      }
    }
  }
  EXPECT_GT(total.accepted_tokens, 50);
  EXPECT_GT(total.drafted_tokens - total.accepted_tokens, 50);
  EXPECT_GT(total.cached_tokens, 500);
}

class SpeculationLimits : public SmallModelTest {
 protected:
  SpeculationLimits() {
    add_drafter(options.model, 4);
    options.speculation = Speculation::always;
  }

  Update without_speculation(const Request& request) {
    EngineOptions plain = options;
    plain.speculation = Speculation::off;
    return Engine(plain).submit(request).wait();
  }
};

TEST_F(SpeculationLimits, PreemptionChangesNothing) {
  // Two sequences run, and their caches outgrow the rest of this.
  options.memory_bytes = 640 << 10;
  options.chunk_size = 64;
  Engine engine(options);
  std::vector<Request> requests;
  std::vector<Generation> generations;
  for (int i = 0; i < 2; ++i) {
    requests.push_back(easily_guessed(tokens(static_cast<int>(engine.info().cache_capacity / 2 - 64)), 150));
    generations.push_back(engine.submit(requests.back()));
  }
  for (int i = 0; i < 2; ++i) {
    const Update result = generations[i].wait();
    expect_same(result, without_speculation(requests[i]));
    EXPECT_GT(result.usage.accepted_tokens, 0);
  }
  EXPECT_GT(engine.stats().preemptions, 0);
}

TEST_F(SpeculationLimits, AGuessNeverPassesTheContext) {
  for (const int context : {63, 64, 65}) {
    options.max_context = context;
    const Request request = easily_guessed(tokens(40), 100);
    const Update result = Engine(options).submit(request).wait();
    expect_same(result, without_speculation(request));
    EXPECT_GT(result.usage.accepted_tokens, 0);
  }
}

TEST_F(SpeculationLimits, EachTokenOfAMaskedRequestWaitsForItsMask) {
  Engine engine(options);
  Request request = greedy(tokens(5), 8);
  request.masked = true;
  Generation generation = engine.submit(request);
  for (const Token allowed : {4, 4, 4, 9, 9, 4, 4, 9}) {
    generation.allow({1U << allowed});
    Update update;
    while (update.tokens.empty()) update = generation.next();
    EXPECT_EQ(ids_of(update.tokens), std::vector{allowed});
    EXPECT_EQ(update.usage.drafted_tokens, 0);
  }
}

TEST_F(SpeculationLimits, MasksForTheGuessesLetAStepDrawManyTokens) {
  // The masks dictate a passage of the prompt, with one token changed.
  Request request = greedy(tokens(60), 50);
  request.masked = true;
  std::vector<Token> passage(request.prompt.begin() + 5, request.prompt.begin() + 55);
  passage[30] = passage[30] == 0 ? 1 : 0;
  const auto dictate = [&](Speculation speculation) {
    options.speculation = speculation;
    Engine engine(options);
    const auto mask_at = [&](size_t index) {
      Mask mask(passage.at(index) / 32 + 1);
      mask.back() = 1U << passage[index] % 32;
      return mask;
    };
    Generation generation = engine.submit(request);
    Update all;
    while (all.tokens.size() < passage.size()) {
      std::vector<Mask> later;
      for (size_t i = 0; i < all.guesses.size() && all.guesses[i] == passage[all.tokens.size() + i]; ++i)
        later.push_back(mask_at(all.tokens.size() + i + 1));
      generation.allow(mask_at(all.tokens.size()), later);
      for (const size_t before = all.tokens.size(); all.tokens.size() == before;)
        merge(all, generation.next());
    }
    merge(all, generation.wait());
    return all;
  };
  const Update result = dictate(Speculation::always);
  EXPECT_EQ(ids_of(result.tokens), passage);
  EXPECT_GT(result.usage.accepted_tokens, 25);
  expect_same(result, dictate(Speculation::off));
}

TEST_P(Speculating, EveryKindOfStateSurvivesWrongGuesses) {
  for (const char* family : {"embla", "gemma4", "kolibri", "qwen3.5", "gpt-oss"}) {
    SCOPED_TRACE(family);
    EngineOptions options = options_for(GetParam(), concat("tests/data/families/", family));
    std::mt19937 random(1);
    const Request request = easily_guessed(random_tokens(random, 20), 70);
    options.speculation = Speculation::off;
    const Update expected = Engine(options).submit(request).wait();
    options.speculation = Speculation::always;
    const Update result = Engine(options).submit(request).wait();
    expect_same(result, expected);
    EXPECT_GT(result.usage.accepted_tokens, 5);
    EXPECT_GT(result.usage.drafted_tokens, 2 * result.usage.accepted_tokens);
  }
}

TEST(PromptLookup, FollowsACopyPastAnEdit) {
  std::vector<Token> context(5000);
  std::iota(context.begin(), context.end(), 0);
  // A later passage begins as the text after the edit does.
  std::copy_n(context.begin() + 141, 2, context.begin() + 4000);
  PromptLookup lookup;
  const auto write = [&](Token first, Token end) {
    Proposal proposal;
    for (Token token = first; token < end; ++token) {
      context.push_back(token);
      proposal = lookup.propose(context, 3);
    }
    return proposal;
  };
  EXPECT_TRUE(write(100, 101).tokens.empty());
  const Proposal early = write(101, 102);
  EXPECT_EQ(early.tokens, (std::vector{102, 103, 104}));
  EXPECT_GT(write(102, 140).chances.back(), early.chances.front());
  EXPECT_TRUE(write(9000, 9001).tokens.empty());
  EXPECT_EQ(write(141, 143).tokens, (std::vector{143, 144, 145}));
}

TEST(PromptLookup, ContinuesAShortCycle) {
  EXPECT_EQ(PromptLookup().propose(std::vector{7, 1, 2, 1, 2}, 5).tokens, (std::vector{1, 2, 1, 2, 1}));
}

// Tokens a second, over those without guesses, on a machine where each guess adds this share to a step.
double simulated_gain(int sequences, double chance, double true_cost) {
  GuessBudget budget(0.1, 0);
  std::vector<double> chances{chance};
  while (chances.size() < 15) chances.push_back(chances.back() * chance);
  double tokens = 0;
  double seconds = 0;
  for (int step = 0; step < 4000; ++step) {
    int guesses = 0;
    for (const int granted : budget.grant(std::vector(sequences, chances), 512)) {
      guesses += granted;
      tokens += std::accumulate(chances.begin(), chances.begin() + granted, 1.0);
    }
    budget.observe(sequences, guesses, 1 + true_cost * guesses);
    seconds += 1 + true_cost * guesses;
  }
  return tokens / sequences / seconds;
}

TEST(GuessBudget, LearnsWhatGuessesCost) {
  for (const int sequences : {1, 4, 32}) {
    for (const double chance : {0.1, 0.4, 0.7, 0.9})
      EXPECT_GT(simulated_gain(sequences, chance, 0.9 / sequences), 0.97);
    EXPECT_GT(simulated_gain(sequences, 0.95, 0.02 / sequences), 5);
  }
}

}  // namespace
}  // namespace hysparse::test
