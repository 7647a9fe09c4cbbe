// One row too few moves an answer too little to notice, so the rows that really run are counted.
#include <map>

#include "backend/reference/reference.h"
#include "engine/harness.h"
#include "engine/loop.h"
#include "hysparse/pages.h"
#include "support/trace.h"

namespace hysparse::test {
namespace {

// Notes the positions of each layer's queries, by the order in which a step's layers come.
class RecordingBackend : public ReferenceBackend {
 public:
  explicit RecordingBackend(std::vector<std::multiset<int>>& queries)
      : ReferenceBackend({}), queries_(queries) {}

  void embed(const Embed& op) override {
    layer_ = 0;
    ReferenceBackend::embed(op);
  }

  void attend(const Attend& op) override {
    for (const Span& span : op.spans.host) {
      for (int i = 0; i < span.rows && !op.accumulate; ++i) queries_[layer_].insert(span.first_position + i);
    }
    layer_ += op.accumulate ? 0 : 1;
    ReferenceBackend::attend(op);
  }

 private:
  std::vector<std::multiset<int>>& queries_;
  size_t layer_ = 0;
};

Update finish(Loop& loop, const Request& request) {
  const auto channel = loop.submit(request);
  Update all;
  while (!all.finish_reason) merge(all, channel->next(std::nullopt).value());
  return all;
}

TEST(Rows, ThatRunAreThoseOfATrace) {
  const ScratchFolder folder;
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const EngineOptions options{.model = write_random_config(folder, random),
                                .random_weights = true,
                                .chunk_size = between(random, 1, 40)};
    const Plan plan = describe_model(options.model).plan;
    std::vector<std::multiset<int>> queries(plan.layers.size());
    Loop loop(options, std::make_unique<RecordingBackend>(queries));
    const int length = between(random, 1, 60);
    finish(loop, greedy(random_tokens(random, length), 1));
    const Trace trace = Tracer(plan, {0, 0, length - 1, length}).trace;
    for (size_t layer = 0; layer < queries.size(); ++layer) {
      EXPECT_EQ(queries[layer], std::multiset(trace.queries[layer].begin(), trace.queries[layer].end()))
          << "layer " << layer;
    }
  }
}

using RowsAfterReuse = SmallModelTest;

TEST_F(RowsAfterReuse, AreOnlyThoseThatChanged) {
  std::vector<std::multiset<int>> queries(6);
  Loop loop(options, std::make_unique<RecordingBackend>(queries));
  const auto rows_for = [&](const std::vector<Token>& prompt) {
    for (auto& layer : queries) layer.clear();
    finish(loop, greedy(prompt, 1));
    return std::pair{queries[0].size(), queries[2].size()};
  };
  std::vector<Token> prompt = tokens(400);
  EXPECT_EQ(rows_for(prompt), std::pair(size_t{400}, size_t{6}));
  prompt.insert(prompt.end(), {1, 2});
  EXPECT_EQ(rows_for(prompt), std::pair(size_t{2}, size_t{2})) << "the windows come from a snapshot";
  prompt[100] = (prompt[100] + 1) % kSmallVocabulary;
  // The token and the 10 after it, the tail of 6, and before each the 5 that layer 1's window needs.
  EXPECT_EQ(rows_for(prompt), std::pair(size_t{11 + 6 + 2 * 5}, size_t{6}));
}

TEST_F(RowsAfterReuse, AreOnlyTheTailWhenPagesAreSupplied) {
  options.accept_pages = true;
  std::vector<std::multiset<int>> queries(6);
  Loop loop(options, std::make_unique<RecordingBackend>(queries));
  Request request = greedy(tokens(400), 1);
  request.awaits_pages = true;
  const auto channel = loop.submit(request);
  Prefiller prefiller(options);
  prefiller.begin(request.prompt, 0);
  while (const auto pages = prefiller.next()) channel->supply(pages->positions.first, pages->bytes);
  while (!channel->next(std::nullopt).value().finish_reason) continue;
  EXPECT_EQ(std::pair(queries[0].size(), queries[2].size()), std::pair(size_t{6 + 5}, size_t{6}));
}

}  // namespace
}  // namespace hysparse::test
