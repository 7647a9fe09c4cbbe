#include <cmath>

#include "base/fail.h"
#include "support/rig.h"

namespace hysparse::test {
namespace {

HYSPARSE_OPERATION_SUITE(Sampler);

constexpr int kStride = 6;

std::vector<Alternative> run_sample(Rig& rig, const Floats& logits, int token_count,
                                    const std::vector<Draw>& draws, float cap = 0) {
  const int64_t count = std::ssize(draws) * kStride;
  Alternative* results = rig.put(std::vector<Alternative>(count));
  const Rows rows = rig.rows(logits, static_cast<int>(logits.size() / draws.size()), DType::f32);
  // A GPU spreads each of a few rows over several blocks.
  const int at_once = cap != 0 ? 12 : rows.rows;
  for (int first = 0; first < rows.rows; first += at_once) {
    rig->sample({rows.slice(first, std::min(at_once, rows.rows - first)), cap, token_count,
                 rig.put(draws) + first, results + ptrdiff_t{first} * kStride, kStride});
  }
  return rig.get(results, count);
}

std::vector<Draw> varied_draws(Rig& rig, int token_count) {
  std::vector<Draw> draws{{},
                          {.forced = 7},
                          {.temperature = 1e-9F},
                          {.temperature = 1, .top_k = 1},
                          {.temperature = 0.7F, .top_k = 20},
                          {.temperature = 0.5F, .top_k = token_count + 5},
                          {.temperature = 0.6F, .top_p = 0.8F},
                          {.temperature = 1, .top_p = 1e-6F},
                          {.temperature = 1.3F, .min_p = 0.1F},
                          {.temperature = 2, .top_k = 50, .top_p = 0.9F, .min_p = 0.02F}};
  const size_t kinds = draws.size();
  for (size_t i = 0; i < 2 * kinds; ++i) draws.push_back(draws[i]);
  for (size_t i = 0; i < draws.size(); ++i) {
    draws[i].uniform = random_unit(3, i);
    draws[i].top_count = static_cast<int>(i % kStride);
    if (i / kinds == 1) {
      std::vector<LogitEdit> edits;
      for (Token id = 0; id < token_count; id += 3) edits.push_back({id, 1.5F, rig.normal(1, 2)[0]});
      draws[i].edits = rig.put(edits);
      draws[i].edit_count = static_cast<int>(edits.size());
    } else if (i / kinds == 2) {
      std::vector<uint32_t> mask(ceil_div(token_count, 32));
      for (uint32_t& word : mask) word = rig.random()() & 0x55555555;
      draws[i].mask = rig.put(mask);
    }
  }
  return draws;
}

TEST_P(Sampler, DrawsAsTheReferenceDoes) {
  for (const int vocab : {101, 20000}) {
    for (const bool tied : {false, true}) {
      SCOPED_TRACE(concat("vocabulary ", vocab, tied ? ", with ties" : ""));
      const auto [actual, expected] = both([&](Rig& rig) {
        const std::vector<Draw> draws = varied_draws(rig, vocab - 4);
        Floats logits = rig.normal(std::ssize(draws) * vocab, 3);
        for (float& logit : logits) logit = tied ? std::round(logit) : logit;
        // A padding id that would win.
        for (size_t row = 1; row <= draws.size(); ++row) logits[row * vocab - 1] = 15;
        return run_sample(rig, logits, vocab - 4, draws, tied ? 0 : 30);
      });
      for (size_t i = 0; i < expected.size(); ++i) {
        if (i % kStride > i / kStride % kStride) continue;
        EXPECT_EQ(actual[i].id, expected[i].id) << "row " << i / kStride << ", result " << i % kStride;
        EXPECT_NEAR(actual[i].logprob, expected[i].logprob, 1e-4);
      }
    }
  }
}

TEST_P(Sampler, FollowsTheDistribution) {
  // Evenly spread draws must land in proportion to 1 : 2 : 5, which is what top-p keeps of 1 : 2 : 5 : 0.5.
  std::vector<Draw> draws(80);
  Floats logits;
  for (size_t i = 0; i < draws.size(); ++i) {
    draws[i] = {.temperature = 2, .top_p = 0.9F, .uniform = (static_cast<float>(i) + 0.5F) / 80};
    for (const float weight : {1.0F, 2.0F, 5.0F, 0.5F}) logits.push_back(2 * std::log(weight));
  }
  const auto [actual, expected] = both([&](Rig& rig) {
    const auto results = run_sample(rig, logits, 4, draws);
    std::vector<int> counts(4);
    for (size_t i = 0; i < draws.size(); ++i) ++counts.at(results[i * kStride].id);
    return counts;
  });
  EXPECT_EQ(expected, (std::vector{10, 20, 50, 0}));
  EXPECT_EQ(actual, expected);
}

TEST_P(Sampler, ReportsLogitsThatAreNotFinite) {
  Rig rig(backend(), backend().traits());
  const auto results = run_sample(rig, Floats(200, std::nanf("")), 100,
                                  {{}, {.temperature = 1, .top_p = 0.5F, .top_count = 2}});
  for (const Alternative& result : {results[0], results[kStride]}) {
    EXPECT_TRUE(result.id >= 0 && result.id < 100);
    EXPECT_TRUE(std::isnan(result.logprob));
  }
}

}  // namespace
}  // namespace hysparse::test
