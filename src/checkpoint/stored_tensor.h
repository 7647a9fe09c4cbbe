#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/fail.h"
#include "checkpoint/json.h"
#include "checkpoint/mapped_file.h"

namespace hysparse {

using Dimensions = std::vector<int64_t>;

// As JSON: "[2, 3]".
std::string list_of(const Dimensions& dimensions);

// Of a large tensor's bytes, so many are in memory at a time.
constexpr int64_t kResidentBytes = 16 << 20;

// A tensor that lies whole within its file.
struct StoredTensor {
  std::string name;
  std::string dtype;      // as its file's format spells it
  Dimensions dimensions;  // the outermost first
  std::shared_ptr<const MappedFile> file;
  int64_t offset = 0;
  int64_t bytes = 0;

  std::shared_ptr<const std::byte> data() const { return file->borrow(offset, bytes); }
  // Of a tensor of floats or of INT8.
  std::vector<float> floats() const;

  // Dimensions of one do not count.
  bool has_shape(const Dimensions& wanted) const;
  void require_shape(const Dimensions& wanted) const;
  void require(const std::string& type, const Dimensions& wanted) const;

  template <typename... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(ErrorKind::checkpoint, file->path().string(), ": tensor ", printable(name), " ", parts...);
  }
};

using StoredTensors = std::map<std::string, StoredTensor>;

DType type_of(const StoredTensor& tensor);

}  // namespace hysparse
