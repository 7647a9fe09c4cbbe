// Reuse in models whose state cannot be cut back.
#include <algorithm>
#include <fstream>
#include <thread>

#include "checkpoint/checkpoint.h"
#include "engine/harness.h"
#include "plan/cost.h"

namespace hysparse::test {
namespace {

constexpr Token kMessageEnd = 0;

std::vector<Token> messages_of(std::mt19937& random, const std::vector<int>& lengths) {
  std::vector<Token> tokens;
  for (const int length : lengths) {
    for (const Token token : random_tokens(random, length - 1)) tokens.push_back(std::max(token, 1));
    tokens.push_back(kMessageEnd);
  }
  return tokens;
}

// Biases leave three tokens to choose from, so that a random drafter is often right.
Request turn_of(std::vector<Token> prompt, int64_t max_tokens = 4) {
  Request request = greedy(std::move(prompt), max_tokens);
  request.sampling.logit_bias = {{1, 30}, {2, 30}, {3, 30}};
  request.stop_tokens = {kMessageEnd};
  return request;
}

EngineOptions cold_options(const std::string& model) {
  return {.model = model, .device = Device::reference, .reuse = Reuse::off, .speculation = Speculation::off};
}

void change_history(std::vector<Token>& tokens, std::mt19937& random) {
  const auto place = tokens.begin() + between(random, 0, static_cast<int>(tokens.size()) - 1);
  const std::vector<Token> fresh = messages_of(random, {between(random, 2, 30)});
  switch (between(random, 0, 4)) {
    case 0: tokens.insert(place, fresh.begin(), fresh.end()); break;
    case 1: tokens.erase(place + 1, std::min(tokens.end(), place + 20)); break;
    case 2: tokens.erase(place + 1, tokens.end()); break;
    case 3: tokens.insert(tokens.end(), fresh.begin(), fresh.end()); break;
    default: break;
  }
  tokens.resize(std::min<size_t>(tokens.size(), 200));
}

using RecurrentProperties = testing::TestWithParam<Target>;
INSTANTIATE_TEST_SUITE_P(On, RecurrentProperties, testing::ValuesIn(exact_targets()), target_name);

TEST_P(RecurrentProperties, NoHistoryChangesAnExactAnswer) {
  static std::map<std::tuple<int, int, size_t>, Update> cold_answers;
  Usage total;
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ScratchFolder folder;
    const std::string model =
        seed % 4 == 3 ? "tests/data/families/qwen3.5-moe" : "tests/data/families/qwen3.5";
    const Plan plan = describe_model(model).plan;
    Engine cold(cold_options(model));
    EngineOptions options = options_for(GetParam(), model);
    options.chunk_size = between(random, 3, 90);
    options.reuse = seed % 3 == 1 ? Reuse::full : Reuse::splice;
    options.splice_seam = options.splice_tail = 2;
    options.speculation = Speculation::always;
    // So little that snapshots and contexts are evicted.
    if (seed % 2 == 1)
      options.memory_bytes =
          6 * recurrent_bytes(plan) + 8 * kPageSlots * growing_entry_bytes(plan, DType::f32);
    if (seed % 3 != 2) options.cache_dir = folder.path() / "saved";
    auto engine = std::make_unique<Engine>(options);

    std::vector<std::vector<Token>> histories{messages_of(random, {30, 25, 40, 25}),
                                              messages_of(random, {40, 30})};
    for (int turn = 0; turn < 6; ++turn) {
      SCOPED_TRACE(turn);
      if (turn == 3) {
        engine.reset();
        engine = std::make_unique<Engine>(options);
      }
      if (random() % 6 == 0) histories[1] = histories[0];
      std::vector<Request> requests;
      std::vector<Generation> generations;
      for (std::vector<Token>& history : histories) {
        change_history(history, random);
        Request& request = requests.emplace_back(turn_of(history, between(random, 1, 6)));
        request.prompt_logprobs = random() % 8 == 0;
        if (random() % 5 == 0) engine->submit(request).next();
        if (random() % 2 == 0) total.spliced_tokens += engine->submit(request).wait().usage.spliced_tokens;
        request.full_compute = true;
        generations.push_back(engine->submit(request));
      }
      for (size_t i = 0; i < histories.size(); ++i) {
        const Update result = generations[i].wait();
        const auto [answer, is_new] = cold_answers.try_emplace({seed, turn, i});
        if (is_new) answer->second = cold.submit(requests[i]).wait();
        expect_same(result, answer->second);
        total.cached_tokens += result.usage.cached_tokens;
        total.drafted_tokens += result.usage.drafted_tokens;
        total.accepted_tokens += result.usage.accepted_tokens;
        for (const Token token : ids_of(result.tokens)) histories[i].push_back(token);
      }
    }
  }
  EXPECT_GT(total.cached_tokens, 3000);
  EXPECT_GT(total.spliced_tokens, 100);
  EXPECT_GT(total.accepted_tokens, 10);
  EXPECT_GT(total.drafted_tokens - total.accepted_tokens, 10);
}

class Snapshots : public testing::Test {
 protected:
  static int64_t cached(Engine& engine, const std::vector<Token>& prompt) {
    return engine.submit(turn_of(prompt, 1)).wait().usage.cached_tokens;
  }
  static std::vector<Token> edited(std::vector<Token> tokens, int position) {
    tokens[position] = tokens[position] % 5 + 1;
    return tokens;
  }

  ScratchFolder folder;
  std::mt19937 random{1};
  EngineOptions options{
      .model = "tests/data/families/qwen3.5", .device = Device::reference, .repair = Repair::off};
  std::vector<Token> history = messages_of(random, {50, 40, 60, 30});
};

TEST_F(Snapshots, ServeTheNextTurnHoweverTheReplyComesBack) {
  Engine engine(options);
  std::vector<Token> prompt = history;
  prompt.insert(prompt.end(), {7, 8, 9});  // as a template opens the reply and its reasoning
  for (const Token token : ids_of(engine.submit(turn_of(prompt, 9)).wait().tokens)) prompt.push_back(token);
  prompt.insert(prompt.end(), {kMessageEnd, 5, 6});
  EXPECT_EQ(cached(engine, prompt), 180 + 3 + 8) << "the reply's last token never ran";
  EXPECT_EQ(cached(engine, edited(prompt, 185)), 183);
  EXPECT_EQ(cached(engine, edited(prompt, 182)), 180);
  EXPECT_EQ(cached(engine, edited(prompt, 149)), 90);
  EXPECT_EQ(cached(engine, edited(prompt, 50)), 50);
}

TEST_F(Snapshots, SurviveARestartAndTheirLossCostsOnlyReuse) {
  options.cache_dir = folder.path() / "saved";
  const auto after_restart = [&](const std::vector<Token>& prompt) {
    const Update result = Engine(options).submit(turn_of(prompt)).wait();
    expect_same(result, Engine(cold_options(options.model)).submit(turn_of(prompt)).wait());
    return result.usage.cached_tokens;
  };
  EXPECT_EQ(after_restart(history), 0);
  EXPECT_GE(after_restart(history), 150);
  EXPECT_EQ(after_restart(edited(history, 100)), 90);
  for (const auto& file : std::filesystem::directory_iterator(options.cache_dir)) {
    if (file.path().filename().string().starts_with("90-")) std::filesystem::resize_file(file, 99);
  }
  EXPECT_EQ(after_restart(edited(history, 101)), 50);
  for (const auto& file : std::filesystem::directory_iterator(options.cache_dir)) {
    if (file.path().extension() == ".hysparse-entries") std::filesystem::remove(file);
  }
  EXPECT_EQ(after_restart(history), 0);
}

TEST_F(Snapshots, AreThinnedToThoseThatSaveTheMost) {
  std::ofstream(folder.path() / "config.json") << R"({"model_type": "qwen3_5_text", "vocab_size": 96,
    "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 8,
    "num_attention_heads": 1, "max_position_embeddings": 16384, "linear_num_key_heads": 1, "linear_conv_kernel_dim": 2,
    "linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 128})";
  const int64_t state = recurrent_bytes(describe_model(folder.path()).plan);
  Engine engine(
      {.model = folder.path(), .device = Device::cpu, .random_weights = true, .memory_bytes = 3 * 8 * state});
  history = messages_of(random, std::vector(90, 100));
  cached(engine, history);
  EXPECT_EQ(cached(engine, history), 8999);
  EXPECT_GE(cached(engine, edited(history, 8300)), 8192);
  EXPECT_GE(cached(engine, edited(history, 4200)), 4096);
}

TEST_F(Snapshots, LetASpliceGoOnFromJustBeforeTheTailOfALongMessage) {
  options.reuse = Reuse::splice;
  options.splice_seam = options.splice_tail = 4;
  Engine engine(options);
  history = messages_of(random, {40, 200});
  cached(engine, history);
  history.erase(history.begin() + 10, history.begin() + 20);
  EXPECT_GE(cached(engine, history), 230 - 10 - 4 - 4 - 2);
}

TEST_F(Snapshots, LetAnEditedHistoryBeSplicedAndRepaired) {
  options.reuse = Reuse::splice;
  options.splice_seam = options.splice_tail = 4;
  options.repair = Repair::on;
  options.chunk_size = 32;
  Engine engine(options);
  cached(engine, history);
  history.erase(history.begin() + 55, history.begin() + 85);
  history.insert(history.end(), {5, 6, 7, 8, 9});
  const Usage usage = engine.submit(turn_of(history)).wait().usage;
  EXPECT_EQ(usage.cached_tokens - usage.spliced_tokens, 50);
  EXPECT_GE(usage.spliced_tokens, 150 - 55 - 4);
  while (engine.stats().running > 0 || engine.stats().awaiting_repair > 0)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  const Update repaired = engine.submit(turn_of(history)).wait();
  EXPECT_GE(repaired.usage.cached_tokens, 150);
  EXPECT_EQ(repaired.usage.spliced_tokens, 0);
  expect_same(repaired, Engine(cold_options(options.model)).submit(turn_of(history)).wait());
}

}  // namespace
}  // namespace hysparse::test
