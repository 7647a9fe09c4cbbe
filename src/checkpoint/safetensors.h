#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/fail.h"
#include "checkpoint/json.h"
#include "checkpoint/mapped_file.h"

namespace hysparse {

using Dimensions = std::vector<int64_t>;

// As JSON: "[2, 3]".
std::string list_of(const Dimensions& dimensions);

// A tensor that lies whole within its file.
struct StoredTensor {
  std::string name;
  std::string dtype;  // as safetensors spells it
  Dimensions dimensions;
  std::shared_ptr<const MappedFile> file;
  int64_t offset = 0;
  int64_t bytes = 0;

  std::shared_ptr<const std::byte> data() const { return file->borrow(offset, bytes); }

  template <typename... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(ErrorKind::checkpoint, file->path().string(), ": tensor ", printable(name), " ", parts...);
  }
};

// The tensors of model.safetensors, or of the shards that model.safetensors.index.json lists.
class Safetensors {
 public:
  explicit Safetensors(const std::filesystem::path& folder);
  static Safetensors single_file(const std::filesystem::path& path);

  // Its tensors are named "file/tensor".
  void add_file(const std::string& name);

  const std::map<std::string, StoredTensor>& all() const { return tensors_; }
  bool has(const std::string& name) const { return tensors_.contains(name); }
  const StoredTensor& at(const std::string& name) const;

 private:
  Safetensors() = default;

  std::filesystem::path listing_;  // the file that should name every tensor
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace hysparse
