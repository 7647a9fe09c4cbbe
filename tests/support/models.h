#pragma once

#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "hysparse/request.h"
#include "plan/plan.h"

namespace hysparse::test {

// A new folder, removed with all in it.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path_); }
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

inline int between(std::mt19937& random, int least, int most) {
  return least + static_cast<int>(random() % (most - least + 1));
}

// Writes the config.json of a tiny model with any of the family's features, and returns its path.
std::string write_random_config(const ScratchFolder& folder, std::mt19937& random);

// A tiny HySparse2 whose entries reach back 10 tokens.
std::string write_small_hysparse2(const ScratchFolder& folder);

// An ordinary model of Qwen2's family, whose layers from `full_layers` on read only a window.
std::string write_ordinary_config(const ScratchFolder& folder, int layers, int full_layers);

// Writes a checkpoint, since each back end makes its own random weights.
void write_weights(const std::filesystem::path& folder, const Plan& plan, uint64_t seed);

std::string write_file(const std::filesystem::path& path, const std::string& text);

constexpr int kSmallVocabulary = 90;

std::vector<Token> random_tokens(std::mt19937& random, int count);

// In order of name.
std::vector<std::string> folders_in(const std::string& parent);

}  // namespace hysparse::test
