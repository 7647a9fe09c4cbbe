// Against log-probabilities from other implementations.
#include "base/fail.h"
#include "checkpoint/json.h"
#include "engine/harness.h"

namespace hysparse::test {
namespace {

using Checkpoints = testing::TestWithParam<Target>;
INSTANTIATE_TEST_SUITE_P(On, Checkpoints, testing::ValuesIn(exact_targets()), target_name);

std::vector<Token> tokens_in(const Json& list) {
  std::vector<Token> tokens;
  for (const Json& item : list.items()) tokens.push_back(static_cast<Token>(item.integer(0, 1 << 20)));
  return tokens;
}

void expect_case(const Update& actual, const Json& expected, bool with_prompt, double tolerance) {
  ASSERT_EQ(ids_of(actual.tokens), tokens_in(expected["tokens"]));
  const std::vector<Json> tops = expected["top_logprobs"].items();
  for (size_t i = 0; i < tops.size(); ++i) {
    const std::vector<Json> top = tops[i].items();
    for (size_t k = 0; k < top.size(); ++k)
      EXPECT_NEAR(actual.tokens[i].top.at(k).logprob, top[k]["logprob"].number(), tolerance);
  }
  const std::vector<Json> prompt = with_prompt ? expected["prompt_logprobs"].items() : std::vector<Json>();
  ASSERT_EQ(actual.prompt_logprobs.size(), prompt.size());
  for (size_t i = 0; i < prompt.size(); ++i)
    EXPECT_NEAR(actual.prompt_logprobs[i].logprob, prompt[i].number(), tolerance) << "position " << i;
}

void expect_folder(const Target& target, const std::string& folder, Prefill schedule, bool with_prompt,
                   double tolerance) {
  SCOPED_TRACE(
      concat(folder, ", schedule ", static_cast<int>(schedule), ", prompt log-probabilities ", with_prompt));
  EngineOptions options = options_for(target, folder);
  options.prefill = schedule;
  options.reuse = Reuse::off;
  Engine engine(options);
  const std::vector<Json> cases = Json::load(folder + "/expected.json").items();
  ASSERT_FALSE(cases.empty());
  std::vector<Generation> generations;
  for (const Json& expected : cases) {
    generations.push_back(engine.submit({.prompt = tokens_in(expected["prompt"]),
                                         .max_tokens = std::ssize(expected["tokens"].items()),
                                         .ignore_eos = true,
                                         .top_logprobs = 5,
                                         .prompt_logprobs = with_prompt}));
  }
  for (size_t i = 0; i < cases.size(); ++i)
    expect_case(generations[i].wait(), cases[i], with_prompt, tolerance);
}

TEST_P(Checkpoints, HySparseVariantsUnderEverySchedule) {
  const auto folders = folders_in("tests/data/cases");
  ASSERT_EQ(folders.size(), 8);
  for (const std::string& folder : folders) {
    expect_folder(GetParam(), folder, Prefill::demand, false, 1e-4);
    expect_folder(GetParam(), folder, Prefill::exit, false, 1e-4);
    expect_folder(GetParam(), folder, Prefill::all, true, 1e-4);
  }
}

TEST_P(Checkpoints, OtherFamilies) {
  const auto folders = folders_in("tests/data/families");
  ASSERT_FALSE(folders.empty());
  for (const std::string& folder : folders) {
    for (const bool with_prompt : {false, true})
      expect_folder(GetParam(), folder, Prefill::demand, with_prompt, 1e-3);
  }
}

}  // namespace
}  // namespace hysparse::test
