// Allocations that fail, and a cache directory that is slow, repetitive or full.
#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <set>
#include <thread>

#include "backend/reference/reference.h"
#include "checkpoint/checkpoint.h"
#include "engine/harness.h"
#include "engine/stepped.h"
#include "plan/cost.h"

namespace hysparse::test {
namespace {

// Its hooks may throw. Freed buffers are given out again, as a GPU's allocator does.
class FaultyBackend : public ReferenceBackend {
 public:
  FaultyBackend() : ReferenceBackend({}) {}

  Buffer allocate(int64_t bytes) override {
    on_allocation(0);
    std::vector<Buffer>& equal = buffers_[bytes];
    const auto idle = std::ranges::find(equal, 1, &Buffer::use_count);
    return idle != equal.end() ? *idle : equal.emplace_back(ReferenceBackend::allocate(bytes));
  }
  std::unique_ptr<Region> reserve(int64_t most_bytes) override {
    return std::make_unique<FaultyRegion>(*this, ReferenceBackend::reserve(most_bytes));
  }
  void upload(void* target, const void* host, int64_t bytes) override {
    on_upload();
    ReferenceBackend::upload(target, host, bytes);
  }
  void run_repeatable(uint64_t key, const std::function<void()>& step) override {
    keys.insert(key);
    step();
  }
  void feed_forward(const FeedForward& op) override {
    on_allocation(0);  // of scratch memory, in the middle of a step
    ReferenceBackend::feed_forward(op);
  }

  std::function<void(int64_t region_bytes)> on_allocation = [](int64_t) {};
  std::function<void()> on_upload = [] {};
  std::set<uint64_t> keys;

 private:
  struct FaultyRegion : Region {
    FaultyRegion(FaultyBackend& backend, std::unique_ptr<Region> inner)
        : backend(backend), inner(std::move(inner)) {}
    std::byte* data() const override { return inner->data(); }
    void extend(int64_t bytes) override {
      backend.on_allocation(bytes);
      inner->extend(bytes);
    }
    FaultyBackend& backend;
    std::unique_ptr<Region> inner;
  };

  std::map<int64_t, std::vector<Buffer>> buffers_;
};

struct Faulty : Stepped {
  explicit Faulty(const EngineOptions& options) : Stepped(options, std::make_unique<FaultyBackend>()) {}
  FaultyBackend& backend() const { return dynamic_cast<FaultyBackend&>(*loaded.backend); }
};

[[noreturn]] void run_out() { throw Error(ErrorKind::out_of_memory, "injected"); }

using Faults = SmallModelTest;

TEST_F(Faults, NoSingleFailedAllocationChangesAnyAnswer) {
  options.chunk_size = 32;
  options.reuse = Reuse::prefix;
  options.cache_dir = folder.path() / "saved";
  const std::vector requests{greedy(tokens(40)), greedy(tokens(9)), greedy(tokens(62), 4)};
  std::vector<Update> expected;
  int64_t preemptions = 0;
  // The first round has no fault, and counts the allocations.
  for (int failing = 0, allocations = 1; failing <= allocations; ++failing) {
    SCOPED_TRACE(failing);
    std::filesystem::remove_all(options.cache_dir);
    Faulty engine(options);
    int count = 0;
    engine.backend().on_allocation = [&](int64_t) {
      if (++count == failing) failing % 2 == 0 ? run_out() : throw std::bad_alloc();
    };
    std::vector<std::shared_ptr<Channel>> channels;
    for (const Request& request : requests) channels.push_back(engine.add(request));
    for (size_t i = 0; i < channels.size(); ++i) {
      const Update result = engine.finish(channels[i]);
      if (failing == 0) expected.push_back(result);
      expect_same(result, expected[i]);
    }
    if (failing == 0) allocations = count;
    EXPECT_LE(engine.batch->stats().preemptions, 1);
    preemptions += engine.batch->stats().preemptions;
  }
  EXPECT_GT(preemptions, 20);
}

TEST_F(Faults, OnlyTheRequestThatMemoryCannotHoldFails) {
  Faulty engine(options);
  const Update expected = engine.finish(engine.add(greedy({1, 2, 3}, 6)));
  engine.backend().on_allocation = [](int64_t region_bytes) {
    if (region_bytes > 100'000) run_out();
  };
  const auto before = engine.add(greedy({1, 2, 3}, 6));
  const auto huge = engine.add(greedy(tokens(4000)));
  const auto after = engine.add(greedy({1, 2, 3}, 6));
  expect_error(ErrorKind::out_of_memory, "injected", [&] { engine.finish(huge); });
  expect_same(engine.finish(before), expected);
  expect_same(engine.finish(after), expected);
}

TEST_F(Faults, TwoModelsNeverShareARecordedStep) {
  Faulty engine(options);
  engine.finish(engine.add(greedy({1, 2, 3})));
  const std::set<uint64_t> first = std::exchange(engine.backend().keys, {});
  engine.restart();
  engine.finish(engine.add(greedy({1, 2, 3})));
  ASSERT_FALSE(first.empty());
  for (const uint64_t key : first) EXPECT_FALSE(engine.backend().keys.contains(key));
}

int64_t bytes_read() {
  std::string key;
  int64_t bytes = 0;
  std::ifstream("/proc/self/io") >> key >> bytes;
  return bytes;
}

TEST_F(Faults, ASavedBlockIsReadOnceHoweverOftenItMatches) {
  options.cache_dir = folder.path() / "saved";
  const std::vector<Token> line = tokens(60);
  std::vector<Token> log;
  for (int i = 0; i < 30; ++i) {
    log.insert(log.end(), line.begin(), line.end());
    log.push_back(i);
  }
  Faulty engine(options);
  engine.finish(engine.add(greedy({log.begin(), log.begin() + 200})));
  engine.restart();
  const int64_t before = bytes_read();
  EXPECT_GT(engine.finish(engine.add(greedy(log))).usage.cached_tokens, 1000);
  EXPECT_LT(bytes_read() - before, 2 * 200 * growing_entry_bytes(engine.loaded.description.plan, DType::f32));
}

TEST_F(Faults, OthersDecodeWhileAContextIsLoaded) {
  // Wide entries make short blocks.
  options.model = write_file(folder.path() / "config.json", R"({"model_type": "llama", "vocab_size": 90,
      "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 4,
      "head_dim": 4096, "max_position_embeddings": 512, "eos_token_id": null})");
  options.cache_dir = folder.path() / "saved";
  const Request saved = greedy(tokens(130), 1);
  Faulty engine(options);
  engine.finish(engine.add(saved));
  engine.restart();
  const auto stream = engine.add(greedy({1}, 100));
  engine.batch->step();
  // Each block then takes more than its turn.
  engine.backend().on_upload = [] { std::this_thread::sleep_for(std::chrono::milliseconds(15)); };
  const auto loading = engine.add(saved);
  for (int step = 0; step < 2; ++step) engine.batch->step();
  EXPECT_EQ(stream->next(std::nullopt).value().tokens.size(), 3);
  EXPECT_FALSE(loading->next(std::chrono::milliseconds(0)));
  stream->cancel();
  EXPECT_EQ(engine.finish(loading).usage.cached_tokens, 130);
}

TEST_F(Faults, AFullDiskIsReportedOnceHoweverManyWarningsCameBefore) {
  options.cache_dir = folder.path() / "saved";
  std::filesystem::create_directory(options.cache_dir);
  for (const char name : std::string("abcdefg"))
    write_file(std::filesystem::path(options.cache_dir) / (name + std::string(".hysparse-context")),
               "damaged");
  testing::internal::CaptureStderr();
  Faulty engine(options);
  rlimit sizes{};
  getrlimit(RLIMIT_FSIZE, &sizes);
  const rlimit small{4096, sizes.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  for (int i = 0; i < 2; ++i) EXPECT_EQ(engine.finish(engine.add(greedy(tokens(100)))).tokens.size(), 3);
  setrlimit(RLIMIT_FSIZE, &sizes);
  std::signal(SIGXFSZ, handler);
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_NE(log.find("File too large"), std::string::npos) << log;
  EXPECT_EQ(log.find("not being saved"), log.rfind("not being saved"));
}

}  // namespace
}  // namespace hysparse::test
