#pragma once

#include <gtest/gtest.h>

#include "hysparse/engine.h"
#include "support/models.h"
#include "support/targets.h"

namespace hysparse::test {

inline EngineOptions options_for(const Target& target, const std::string& model) {
  return {.model = model,
          .device = target.device,
          .dtype = target.options.precision,
          .portable_kernels = target.options.portable_kernels,
          .threads = target.options.threads,
          .chunk_size = 64};
}

inline Request greedy(std::vector<Token> prompt, int64_t max_tokens = 3) {
  return {.prompt = std::move(prompt), .max_tokens = max_tokens, .top_logprobs = 3};
}

inline std::vector<Token> ids_of(const std::vector<ScoredToken>& tokens) {
  std::vector<Token> ids;
  for (const ScoredToken& token : tokens) ids.push_back(token.id);
  return ids;
}

// Small random models magnify it.
constexpr double kF32Rounding = 2e-4;

inline void expect_same(const std::vector<ScoredToken>& actual, const std::vector<ScoredToken>& expected) {
  ASSERT_EQ(ids_of(actual), ids_of(expected));
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_NEAR(actual[i].logprob, expected[i].logprob, kF32Rounding) << "token " << i;
    ASSERT_EQ(actual[i].top.size(), expected[i].top.size());
    for (size_t k = 0; k < expected[i].top.size(); ++k) {
      EXPECT_NEAR(actual[i].top[k].logprob, expected[i].top[k].logprob, kF32Rounding)
          << "token " << i << ", rank " << k;
    }
  }
}

inline void expect_same(const Update& actual, const Update& expected) {
  expect_same(actual.tokens, expected.tokens);
  expect_same(actual.prompt_logprobs, expected.prompt_logprobs);
  EXPECT_EQ(actual.finish_reason, expected.finish_reason);
}

// A tiny HySparse2 with random weights, on `reference`.
class SmallModelTest : public testing::Test {
 protected:
  std::vector<Token> tokens(int count) { return random_tokens(random, count); }

  ScratchFolder folder;
  std::mt19937 random{1};
  EngineOptions options{
      .model = write_small_hysparse2(folder), .device = Device::reference, .random_weights = true};
};

template <typename Work>
void expect_error(ErrorKind kind, const std::string& words, Work work) {
  try {
    work();
    ADD_FAILURE() << "no error about " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
}

}  // namespace hysparse::test
