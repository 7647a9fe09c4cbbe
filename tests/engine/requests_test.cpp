#include <cmath>
#include <set>

#include "backend/reference/reference.h"
#include "engine/harness.h"
#include "engine/loop.h"

namespace hysparse::test {
namespace {

using namespace std::chrono_literals;
using Requests = SmallModelTest;

TEST_F(Requests, StopAtAStopTokenOrWhereTheContextEnds) {
  options.max_context = 30;
  Engine engine(options);
  Request request = greedy(tokens(25), 100);
  const Update whole = engine.submit(request).wait();
  EXPECT_EQ(whole.finish_reason, FinishReason::length);
  ASSERT_EQ(whole.tokens.size(), 6);
  request.stop_tokens = {whole.tokens[0].id};
  const Update stopped = engine.submit(request).wait();
  EXPECT_EQ(stopped.finish_reason, FinishReason::stop);
  EXPECT_EQ(ids_of(stopped.tokens), request.stop_tokens);
}

TEST_F(Requests, ForNoTokensStillScoreThePrompt) {
  const Update update =
      Engine(options).submit({.prompt = tokens(9), .max_tokens = 0, .prompt_logprobs = true}).wait();
  EXPECT_EQ(update.finish_reason, FinishReason::length);
  EXPECT_EQ(update.prompt_logprobs.size(), 8);
  EXPECT_TRUE(update.tokens.empty());
}

TEST_F(Requests, AreRepeatableWithASeedAndNeverDrawPadding) {
  options.token_count = 40;
  Engine engine(options);
  Request request{
      .prompt = tokens(5), .max_tokens = 40, .sampling = {.temperature = 3, .top_k = 1000, .seed = 1}};
  const auto first = ids_of(engine.submit(request).wait().tokens);
  EXPECT_LT(*std::max_element(first.begin(), first.end()), 40);
  EXPECT_EQ(ids_of(engine.submit(request).wait().tokens), first);
  request.sampling.seed = 2;
  EXPECT_NE(ids_of(engine.submit(request).wait().tokens), first);
  request.sampling.temperature = 1e-9F;
  EXPECT_EQ(ids_of(engine.submit(request).wait().tokens),
            ids_of(engine.submit(greedy(request.prompt, 40)).wait().tokens));
}

TEST_F(Requests, TakeTheBestTokenAfterPenalties) {
  Engine engine(options);
  const Sampling sampling{.presence_penalty = 0.7F, .frequency_penalty = 0.4F, .logit_bias = {{3, 4.0F}}};
  const Update update =
      engine
          .submit(
              {.prompt = tokens(5), .max_tokens = 30, .sampling = sampling, .top_logprobs = kMaxTopLogprobs})
          .wait();
  std::map<Token, float> counts;
  for (const ScoredToken& token : update.tokens) {
    const auto score = [&](const Alternative& other) {
      return other.logprob + (other.id == 3 ? 4.0F : 0) - (counts[other.id] > 0 ? 0.7F : 0) -
             0.4F * counts[other.id];
    };
    ASSERT_EQ(token.top.size(), kSmallVocabulary);
    EXPECT_EQ(token.id, std::max_element(token.top.begin(), token.top.end(), [&](auto a, auto b) {
                          return score(a) < score(b);
                        })->id);
    ++counts[token.id];
  }
  EXPECT_GT(counts[3], 1);

  const Request repeated{.prompt = tokens(5), .max_tokens = 15, .sampling = {.repetition_penalty = 1000}};
  std::set<Token> seen(repeated.prompt.begin(), repeated.prompt.end());
  for (const Token token : ids_of(engine.submit(repeated).wait().tokens))
    EXPECT_TRUE(seen.insert(token).second);
}

TEST_F(Requests, WaitForTheirMasksWithoutHoldingUpOthers) {
  Engine engine(options);
  Generation masked = engine.submit({.prompt = tokens(20), .masked = true});
  EXPECT_EQ(engine.submit(greedy(tokens(20))).wait().tokens.size(), 3);
  expect_error(ErrorKind::invalid_argument, "allows no token", [&] { masked.allow({0, 0, 1U << 31}); });
  for (const Token wanted : {5, 33}) {
    std::vector<uint32_t> mask(3);
    mask[wanted / 32] = 1U << wanted % 32;
    masked.allow(mask);
    Update update;
    while (update.tokens.empty()) update = masked.next();
    EXPECT_EQ(ids_of(update.tokens), std::vector{wanted});
  }
  masked.finish_at(2);
  const Update end = masked.wait();
  EXPECT_EQ(end.finish_reason, FinishReason::stop);
  EXPECT_EQ(end.usage.completion_tokens, 2);
}

TEST_F(Requests, KeepTheirWorkWhenCancelled) {
  Engine engine(options);
  const std::vector<Token> prompt = tokens(200);
  Generation generation = engine.submit({.prompt = prompt, .masked = true});
  while (generation.next().prefilled_tokens < 199) {
  }
  generation.cancel();
  EXPECT_EQ(generation.wait().finish_reason, FinishReason::cancelled);
  EXPECT_EQ(engine.submit(greedy(prompt)).wait().usage.cached_tokens, 199);
}

TEST_F(Requests, ShareCachesOnlyWithinASalt) {
  Engine engine(options);
  Request request = greedy(tokens(600), 1);
  Generation first = engine.submit(request);
  EXPECT_EQ(engine.submit(request).wait().usage.cached_tokens, 600) << "it waits for the first one's prefill";
  request.cache_salt = "other";
  EXPECT_EQ(engine.submit(request).wait().usage.cached_tokens, 0);
}

TEST_F(Requests, LoseNothingToPreemption) {
  Engine roomy(options);
  // Two sequences run, and their caches outgrow the rest of this.
  options.memory_bytes = 640 << 10;
  options.chunk_size = 64;
  Engine tight(options);
  const auto length = static_cast<int>(tight.info().cache_capacity / 2 - 64);
  std::vector<Request> requests;
  std::vector<Generation> generations;
  for (int i = 0; i < 2; ++i) {
    requests.push_back(
        {.prompt = tokens(length), .max_tokens = 200, .sampling = {.temperature = 1, .seed = i}});
    generations.push_back(tight.submit(requests.back()));
  }
  for (int i = 0; i < 2; ++i) expect_same(generations[i].wait(), roomy.submit(requests[i]).wait());
  EXPECT_GT(tight.stats().preemptions, 0);
}

TEST_F(Requests, AreRefusedWithACause) {
  options.max_batch = 1;
  options.max_queue = 1;
  options.memory_bytes = 200 << 10;
  Engine engine(options);
  const auto refused = [&](ErrorKind kind, const std::string& words, const Request& request) {
    expect_error(kind, words, [&] { engine.submit(request); });
  };
  refused(ErrorKind::invalid_argument, "empty", {});
  refused(ErrorKind::invalid_argument, "token id 90", greedy({1, 90}));
  refused(ErrorKind::invalid_argument, "token id -1", greedy({-1}));
  refused(ErrorKind::invalid_argument, "temperature",
          {.prompt = {1}, .sampling = {.temperature = std::nanf("")}});
  refused(ErrorKind::context_length, "4097 tokens > 4096", greedy(tokens(4097)));
  refused(ErrorKind::out_of_memory, "room for", greedy(tokens(4096)));
  const Generation running = engine.submit({.prompt = {1}, .masked = true});
  const Generation waiting = engine.submit({.prompt = {2}, .masked = true});
  refused(ErrorKind::queue_full, "queue is full", greedy({3}));
}

TEST_F(Requests, NeverStartIfTheWeightsDoNotFit) {
  struct SmallBackend : ReferenceBackend {
    using ReferenceBackend::ReferenceBackend;
    int64_t free_bytes() const override { return 1000; }
  };
  expect_error(ErrorKind::out_of_memory, "in int4",
               [&] { Loop(options, std::make_unique<SmallBackend>(BackendOptions())); });
}

TEST_F(Requests, EndWithTheirEngine) {
  Generation generation = Engine(options).submit({.prompt = {1}, .masked = true});
  EXPECT_EQ(generation.next(10s).value().finish_reason, FinishReason::cancelled);
}

}  // namespace
}  // namespace hysparse::test
