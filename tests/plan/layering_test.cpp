#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace {

TEST(Layering, IncludesPointOnlyDownwards) {
  const std::vector<std::string> layers{"hysparse",  "base",  "plan",   "checkpoint", "backend", "cache",
                                        "scheduler", "model", "engine", "compress",   "bench"};
  const auto height = [&](const std::string& name) {
    return std::find(layers.begin(), layers.end(), name) - layers.begin();
  };
  const std::string directive = "#include \"";
  int includes = 0;
  for (const char* root : {"include", "src"}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
      const std::string own = *std::next(entry.path().begin());
      ASSERT_LT(height(own), std::ssize(layers)) << entry.path();
      std::ifstream file(entry.path());
      for (std::string line; entry.is_regular_file() && std::getline(file, line);) {
        if (!line.starts_with(directive)) continue;
        ++includes;
        EXPECT_LE(height(line.substr(directive.size(), line.find('/') - directive.size())), height(own))
            << entry.path() << ": " << line;
      }
    }
  }
  EXPECT_GT(includes, 100);
}

}  // namespace
