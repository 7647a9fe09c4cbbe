// The GGUF container, versions 2 and 3.
#pragma once

#include <filesystem>

#include "checkpoint/stored_tensor.h"

namespace hysparse::gguf {

// By its first bytes, or else its name, since some programs store models without one.
bool is_gguf(const std::filesystem::path& path);

// A model's header. Every tensor lies whole within its file.
struct File {
  // Of a split model, any part.
  explicit File(const std::filesystem::path& any_part);

  bool has(const std::string& name) const { return tensors.contains(name); }
  const StoredTensor& at(const std::string& name) const {
    if (!has(name)) fail(ErrorKind::checkpoint, path.string(), ": tensor ", name, " is missing");
    return tensors.at(name);
  }

  std::filesystem::path path;  // of the first part
  Json settings;               // an object with a member for each key
  StoredTensors tensors;       // of all parts
};

}  // namespace hysparse::gguf
