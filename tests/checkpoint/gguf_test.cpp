// Damaged GGUF files. What sound ones give is tested from Python, beside llama.cpp.
#include <cstdlib>
#include <cstring>
#include <random>

#include "checkpoint/gguf/file.h"
#include "folders.h"

namespace hysparse {
namespace {

std::string error_in(const Folder& folder, const std::string& bytes) {
  folder.write("model.gguf", bytes);
  return error_of([&] { read_all(folder.path("model.gguf")); });
}

std::string bytes_of_file(const std::string& name) {
  return std::string(MappedFile("tests/data/gguf/" + name + ".gguf").text());
}

size_t header_size(const std::string& name) {
  int64_t first = INT64_MAX;
  for (const auto& [key, tensor] : gguf::File("tests/data/gguf/" + name + ".gguf").tensors)
    first = std::min(first, tensor.offset);
  return first;
}

TEST(Gguf, ACutAnywhereIsNamed) {
  const Folder folder;
  const std::string whole = bytes_of_file("llama");
  ASSERT_EQ(error_in(folder, whole), "");
  for (size_t size = 4; size < whole.size() - 32; size += 1 + size / 8)
    EXPECT_THAT(error_in(folder, whole.substr(0, size)), testing::HasSubstr("is cut off")) << size;
}

TEST(Gguf, AHugeCountIsRefusedBeforeAnythingIsAllocated) {
  const Folder folder;
  const auto header = [](uint64_t keys) {
    return "GGUF" + raw_bytes<uint32_t>({3}) + raw_bytes<uint64_t>({0, keys});
  };
  const std::string array = raw_bytes<uint64_t>({1}) + "k" + raw_bytes<uint32_t>({9, 0});
  EXPECT_THAT(error_in(folder, header(1ULL << 60)), testing::HasSubstr("the limit is"));
  EXPECT_THAT(error_in(folder, header(1) + raw_bytes<uint64_t>({1ULL << 40})),
              testing::HasSubstr("would be over"));
  EXPECT_THAT(error_in(folder, header(1) + array + raw_bytes<uint64_t>({1ULL << 32})),
              testing::HasSubstr("the limit is"));
}

// Each loads, or gives an Error of one line. HYSPARSE_FUZZ_ROUNDS makes the run longer.
TEST(Gguf, SurvivesSeededDamageToItsHeader) {
  const char* wanted = std::getenv("HYSPARSE_FUZZ_ROUNDS");
  const int64_t rounds = wanted != nullptr ? std::strtoll(wanted, nullptr, 10) : 40;
  const Folder folder;
  std::mt19937_64 random(1);
  int64_t refused = 0;
  for (const char* name : {"llama", "smollm3", "qwen3.5", "qwen3-next", "gemma4-moe", "gpt-oss", "mimo"}) {
    const std::string whole = bytes_of_file(name);
    const size_t header = header_size(name);
    for (int64_t round = 0; round < rounds; ++round) {
      std::string bytes = whole;
      for (uint64_t edits = 1 + random() % 2; edits > 0; --edits) {
        // Half of the edits go to the settings, and most to a byte of a number.
        size_t at = random() % (random() % 2 == 0 ? header : 1500);
        while (random() % 16 != 0 && static_cast<unsigned char>(bytes[at]) > ' ') ++at;
        const uint64_t values[] = {0,         1,          2,          3,        255,
                                   INT32_MAX, UINT32_MAX, UINT64_MAX, random(), bytes[at] + 1ULL};
        std::memcpy(&bytes[at], &values[random() % std::size(values)], size_t{1} << random() % 6 / 2);
      }
      refused += error_in(folder, bytes).empty() ? 0 : 1;
    }
  }
  EXPECT_GT(refused, rounds);
}

}  // namespace
}  // namespace hysparse
