#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "base/fail.h"

namespace hysparse {

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  size_ = std::filesystem::file_size(path_, error);
  if (!error && size_ > 0) {
    const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    void* start = descriptor < 0 ? MAP_FAILED : mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (start == MAP_FAILED) {
      error.assign(errno, std::generic_category());
    } else {
      start_.reset(static_cast<char*>(start), [size = size_](char* mapping) { munmap(mapping, size); });
    }
    if (descriptor >= 0) close(descriptor);
  }
  if (error) fail(ErrorKind::checkpoint, "cannot read ", path_.string(), ": ", error.message());
  if (text().starts_with("version https://git-lfs")) {
    fail(ErrorKind::checkpoint, path_.string(), " is a Git LFS pointer; run `git lfs pull` to get the file");
  }
}

std::shared_ptr<const std::byte> MappedFile::borrow(size_t offset, size_t size) const {
  // A neighbour that shares the first or last page simply faults it in again.
  const size_t slack = offset % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return {reinterpret_cast<const std::byte*>(start_.get() + offset),
          [start = start_, offset, size, slack](const std::byte*) {
            madvise(start.get() + offset - slack, size + slack, MADV_DONTNEED);
          }};
}

}  // namespace hysparse
