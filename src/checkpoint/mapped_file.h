#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string_view>

namespace hysparse {

// A file mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::string_view text() const { return {start_.get(), size_}; }

  // Part of the file. Its pages leave the process's memory when the last copy of the pointer goes, so that
  // weights which a back end has repacked are not resident twice.
  std::shared_ptr<const std::byte> borrow(size_t offset, size_t size) const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<char> start_;
  size_t size_ = 0;
};

}  // namespace hysparse
