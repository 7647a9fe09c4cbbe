#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cache/checked_file.h"

namespace hysparse {

constexpr const char* kContextExtension = ".hysparse-context";
constexpr const char* kEntriesExtension = ".hysparse-entries";
constexpr const char* kStateExtension = ".hysparse-state";

// The cache files of a folder, within a size limit. Other files are left alone. A file that cannot be read or
// written costs a warning, never a request.
class CacheFolder {
 public:
  CacheFolder(std::filesystem::path path, int64_t limit, uint64_t identity);

  std::vector<std::string> names() const;
  bool has(const std::string& name) const { return files_.contains(name); }

  std::optional<std::vector<std::byte>> read(const std::string& name);
  bool write(const std::string& name, Bytes payload);
  void mark_used(const std::string& name);
  void remove(const std::string& name);

  // Removes the least recently used files until the rest and `extra` bytes fit, and returns their names.
  std::vector<std::string> trim(int64_t extra);

 private:
  struct File {
    int64_t bytes = 0;
    std::filesystem::file_time_type used;
  };

  void warn(const std::string& name, const char* cause);

  std::filesystem::path path_;
  int64_t limit_;
  std::string label_;
  std::map<std::string, File> files_;
  int64_t total_ = 0;
  std::error_code write_failure_;
  int warnings_ = 0;
};

}  // namespace hysparse
