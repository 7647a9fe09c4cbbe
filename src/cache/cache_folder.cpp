#include "cache/cache_folder.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "base/fail.h"

namespace hysparse {

namespace fs = std::filesystem;

CacheFolder::CacheFolder(fs::path path, int64_t limit, uint64_t identity)
    : path_(std::move(path)), limit_(limit), label_(std::to_string(identity) + '/') {
  std::error_code error;
  fs::create_directories(path_, error);
  if (error || access(path_.c_str(), R_OK | W_OK | X_OK) != 0) {
    fail(ErrorKind::invalid_argument, "cannot use ", path_.string(),
         " as the cache directory: ", error ? error.message() : "permission denied");
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(path_, error)) {
    const fs::path extension = entry.path().extension();
    if (extension == kUnfinishedExtension) fs::remove(entry.path(), error);
    if (extension != kContextExtension && extension != kEntriesExtension && extension != kStateExtension)
      continue;
    const auto bytes = static_cast<int64_t>(entry.file_size(error));
    if (error) continue;
    files_[entry.path().filename()] = {bytes, entry.last_write_time(error)};
    total_ += bytes;
  }
  trim(0);
}

std::vector<std::string> CacheFolder::names() const {
  std::vector<std::string> names;
  names.reserve(files_.size());
  for (const auto& file : files_) names.push_back(file.first);
  return names;
}

std::optional<std::vector<std::byte>> CacheFolder::read(const std::string& name) {
  try {
    return read_checked(path_ / name, label_ + name);
  } catch (const std::runtime_error& error) {
    warn(name, error.what());
    return std::nullopt;
  }
}

bool CacheFolder::write(const std::string& name, Bytes payload) {
  try {
    write_checked(path_ / name, label_ + name, payload);
    const File written{static_cast<int64_t>(fs::file_size(path_ / name)), fs::file_time_type::clock::now()};
    total_ += written.bytes - files_[name].bytes;
    files_[name] = written;
    write_failure_.clear();
    return true;
  } catch (const std::system_error& error) {
    // Once for each spell of failures, however many files have been skipped.
    if (std::exchange(write_failure_, error.code()) != error.code())
      std::cerr << "warning: contexts are not being saved to " << path_.string() << ": "
                << error.code().message() << '\n';
    return false;
  }
}

void CacheFolder::mark_used(const std::string& name) {
  const auto file = files_.find(name);
  if (file == files_.end()) return;
  file->second.used = fs::file_time_type::clock::now();
  std::error_code ignored;
  fs::last_write_time(path_ / name, file->second.used, ignored);
}

void CacheFolder::remove(const std::string& name) {
  const auto file = files_.extract(name);
  if (file.empty()) return;
  total_ -= file.mapped().bytes;
  std::error_code ignored;
  fs::remove(path_ / name, ignored);
}

std::vector<std::string> CacheFolder::trim(int64_t extra) {
  std::vector<std::string> removed;
  while (total_ + extra > limit_ && !files_.empty()) {
    const auto oldest = std::min_element(files_.begin(), files_.end(), [](const auto& a, const auto& b) {
      return a.second.used < b.second.used;
    });
    remove(removed.emplace_back(oldest->first));
  }
  return removed;
}

void CacheFolder::warn(const std::string& name, const char* cause) {
  // Another model's folder would otherwise fill the screen.
  constexpr int kMostWarnings = 5;
  if (++warnings_ > kMostWarnings) return;
  std::cerr << "warning: skipping " << (path_ / name).string() << ": " << cause
            << (warnings_ == kMostWarnings ? "; further ones are skipped silently\n" : "\n");
}

}  // namespace hysparse
