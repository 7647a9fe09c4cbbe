#include <fstream>

#include "engine/harness.h"

namespace hysparse::test {
namespace {

namespace fs = std::filesystem;

class SavedContexts : public SmallModelTest {
 protected:
  SavedContexts() { options.cache_dir = folder.path() / "saved"; }

  // In a new engine, which must give a cold run's answer.
  int64_t cached_tokens(const Request& request) {
    EngineOptions cold = options;
    cold.cache_dir.clear();
    const Update update = Engine(options).submit(request).wait();
    expect_same(update, Engine(cold).submit(request).wait());
    return update.usage.cached_tokens;
  }

  std::vector<fs::path> files() const { return {fs::directory_iterator(options.cache_dir), {}}; }
};

TEST_F(SavedContexts, SurviveRestartsAndEdits) {
  Request request = greedy(tokens(300), 1);
  EXPECT_EQ(cached_tokens(request), 0);
  EXPECT_EQ(cached_tokens(request), 300);
  request.prompt.push_back(7);
  EXPECT_EQ(cached_tokens(request), 300);
  EXPECT_EQ(files().size(), 2) << "the longer context replaces the shorter";
  request.prompt.erase(request.prompt.begin(), request.prompt.begin() + 50);
  EXPECT_EQ(cached_tokens(request), 251 - 10);
  request.cache_salt = "other";
  EXPECT_EQ(cached_tokens(request), 0);
}

TEST_F(SavedContexts, AreSkippedWithAWarningIfDamaged) {
  const Request request = greedy(tokens(100), 1);
  cached_tokens(request);
  for (const fs::path& file : files()) {
    for (const bool cut : {false, true}) {
      if (cut) fs::resize_file(file, fs::file_size(file) / 2);
      if (!cut) std::fstream(file, std::ios::in | std::ios::out).seekp(50).put('!');
      testing::internal::CaptureStderr();
      EXPECT_EQ(cached_tokens(request), 0);
      EXPECT_NE(testing::internal::GetCapturedStderr().find(file.string() + ": it is damaged"),
                std::string::npos);
      EXPECT_EQ(cached_tokens(request), 100) << "it was saved again";
    }
  }
}

TEST_F(SavedContexts, BelongToTheirSettings) {
  const Request request = greedy(tokens(100), 1);
  cached_tokens(request);
  options.quantize.dense = Quantization::int8;
  testing::internal::CaptureStderr();
  EXPECT_EQ(cached_tokens(request), 0);
  EXPECT_NE(testing::internal::GetCapturedStderr().find("other weights or settings"), std::string::npos);
  options.quantize = {};
  EXPECT_EQ(cached_tokens(request), 100);
}

TEST_F(SavedContexts, StayWithinTheirLimitAndSpareOtherFiles) {
  options.cache_dir_bytes = 30000;
  fs::create_directories(options.cache_dir);
  std::ofstream(fs::path(options.cache_dir) / "notes.txt").flush();
  const std::vector requests{greedy(tokens(100), 1), greedy(tokens(100), 1), greedy(tokens(100), 1),
                             greedy(tokens(500), 1)};
  for (const Request& request : requests) {
    cached_tokens(request);
    EXPECT_GE(cached_tokens(request), 100);
    uintmax_t bytes = 0;
    for (const fs::path& file : files()) bytes += fs::file_size(file);
    EXPECT_LE(bytes, 30000);
  }
  EXPECT_EQ(cached_tokens(requests.front()), 0);
  EXPECT_TRUE(fs::exists(fs::path(options.cache_dir) / "notes.txt"));
}

}  // namespace
}  // namespace hysparse::test
