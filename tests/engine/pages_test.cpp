#include "hysparse/pages.h"

#include "checkpoint/checkpoint.h"
#include "engine/harness.h"
#include "plan/entries.h"

namespace hysparse::test {
namespace {

constexpr std::chrono::minutes kPatience{5};

Request awaiting(Request request) {
  request.awaits_pages = true;
  return request;
}

std::vector<Pages> pages_of(Prefiller& prefiller, const std::vector<Token>& prompt, Positions piece) {
  prefiller.begin({prompt.begin(), prompt.begin() + piece.end}, piece.first);
  std::vector<Pages> all;
  while (auto pages = prefiller.next()) all.push_back(std::move(*pages));
  return all;
}

void supply_piece(Generation& generation, Prefiller& prefiller, const Request& request, Positions piece) {
  for (const Pages& pages : pages_of(prefiller, request.prompt, piece))
    generation.supply(pages.positions.first, pages.bytes);
}

// The later piece comes first, and the two overlap.
void expect_pieces_change_nothing(EngineOptions options, const Request& request, int32_t cut) {
  options.accept_pages = true;
  options.reuse = Reuse::off;
  Engine engine(options);
  Generation generation = engine.submit(awaiting(request));
  if (!generation.missing(kPatience).value().empty()) {
    Prefiller prefiller(options);
    EXPECT_LT(prefiller.weight_bytes(), engine.info().weight_bytes);
    supply_piece(generation, prefiller, request, {cut, static_cast<int32_t>(request.prompt.size())});
    supply_piece(generation, prefiller, request, {0, cut + 1});
  }
  const Update update = generation.wait();
  EXPECT_EQ(update.usage.cached_tokens, 0);
  expect_same(update, engine.submit(request).wait());
}

TEST(PagesInPieces, ChangeNothingInRandomModels) {
  const ScratchFolder folder;
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const EngineOptions options{.model = write_random_config(folder, random),
                                .device = Device::reference,
                                .random_weights = true,
                                .chunk_size = between(random, 1, 40)};
    const int length = between(random, 1, 90);
    expect_pieces_change_nothing(options, greedy(random_tokens(random, length)),
                                 between(random, 0, length - 1));
  }
}

using PagesOfFamilies = testing::TestWithParam<Target>;
INSTANTIATE_TEST_SUITE_P(On, PagesOfFamilies, testing::ValuesIn(exact_targets()), target_name);

TEST_P(PagesOfFamilies, ChangeNothing) {
  std::mt19937 random(1);
  for (const char* parent : {"tests/data/cases", "tests/data/families"}) {
    for (const std::string& folder : folders_in(parent)) {
      SCOPED_TRACE(folder);
      std::vector<Token> prompt = random_tokens(random, 90);
      const Plan plan = describe_model(folder).plan;
      if (!plan.recurrent.empty()) {
        expect_error(ErrorKind::invalid_argument, "recurrent", [&] { Prefiller({.model = folder}); });
        continue;
      }
      for (Token& token : prompt) token %= plan.vocab_size;
      expect_pieces_change_nothing(options_for(GetParam(), folder), greedy(prompt), 70);
    }
  }
}

TEST(PagesOfThePaper, TakeAQuarterOfItsWeights) {
  const Plan plan = describe_model("hysparse2-80b").plan;
  const std::set<std::string> names = entry_tensors(plan);
  double all = 0;
  double part = 0;
  for (const TensorSpec& tensor : tensors_of(plan)) {
    all += static_cast<double>(tensor.shape.elements());
    part += names.contains(tensor.name) ? static_cast<double>(tensor.shape.elements()) : 0;
  }
  EXPECT_NEAR(part / all, 0.25, 0.03);
  EXPECT_EQ(entry_overlap(plan), 1524);
  EXPECT_EQ(entry_overlap(describe_model("hysparse-80b").plan), std::nullopt);
}

class AwaitedPages : public SmallModelTest {
 protected:
  AwaitedPages() { options.accept_pages = true; }
};

TEST_F(AwaitedPages, AreOnlyThoseThatAnEditChanged) {
  Engine engine(options);
  Prefiller prefiller(options);
  Request request = greedy(tokens(400));
  engine.submit(request).wait();
  request.prompt[100] = (request.prompt[100] + 1) % kSmallVocabulary;
  Generation generation = engine.submit(awaiting(request));
  const std::vector<Positions> missing = generation.missing(kPatience).value();
  ASSERT_EQ(missing.size(), 1);
  EXPECT_EQ(std::pair(missing[0].first, missing[0].end), std::pair(100, 111));
  EXPECT_EQ(generation.next().reused.size(), 2);
  EXPECT_FALSE(generation.next(std::chrono::milliseconds(20))) << "it waits";
  supply_piece(generation, prefiller, request, missing[0]);
  const Update update = generation.wait();
  EXPECT_EQ(update.usage.cached_tokens, 400 - 11);
  expect_same(update, Engine(options).submit(request).wait());
}

TEST_F(AwaitedPages, AreRefusedUnlessTheyBelong) {
  Engine engine(options);
  const Request request = greedy(tokens(100));
  Generation generation = engine.submit(awaiting(request));
  const auto expect_refusal = [&](const std::string& words, int32_t first, const Pages& pages) {
    expect_error(ErrorKind::invalid_argument, words, [&] { generation.supply(first, pages.bytes); });
  };
  Prefiller prefiller(options);
  Pages pages = pages_of(prefiller, request.prompt, {0, 50}).front();
  generation.supply(0, pages.bytes);
  expect_refusal("refused", 50, pages);
  expect_refusal("refused", 0, pages_of(prefiller, tokens(100), {0, 100}).front());
  pages.bytes.back() ^= std::byte{1};
  expect_refusal("damaged", 0, pages);
  expect_refusal("damaged", 0, {});
  EngineOptions others = options;
  others.quantize.dense = Quantization::int8;
  Prefiller other(others);
  expect_refusal("other weights or settings", 0, pages_of(other, request.prompt, {0, 100}).front());

  generation.stop_waiting();
  expect_same(generation.wait(), Engine(options).submit(request).wait());
}

TEST_F(AwaitedPages, HoldUpOnlyRequestsThatNeedThemToo) {
  Engine engine(options);
  const Request request = greedy(tokens(600));
  Generation first = engine.submit(awaiting(request));
  Generation twin = engine.submit(awaiting(request));
  EXPECT_EQ(engine.submit(greedy(tokens(20))).wait().tokens.size(), 3);
  EXPECT_FALSE(twin.missing(std::chrono::milliseconds(0)));
  Prefiller prefiller(options);
  supply_piece(first, prefiller, request, {0, 450});
  first.cancel();
  EXPECT_EQ(first.wait().finish_reason, FinishReason::cancelled);
  EXPECT_GE(twin.missing(kPatience).value().front().first, 450) << "what arrived stays cached";
}

}  // namespace
}  // namespace hysparse::test
