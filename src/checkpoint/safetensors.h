#pragma once

#include "checkpoint/stored_tensor.h"

namespace hysparse {

// The tensors of model.safetensors, or of the shards that model.safetensors.index.json lists.
class Safetensors {
 public:
  explicit Safetensors(const std::filesystem::path& folder);
  static Safetensors single_file(const std::filesystem::path& path);

  // Its tensors are named "file/tensor".
  void add_file(const std::string& name);

  const StoredTensors& all() const { return tensors_; }
  bool has(const std::string& name) const { return tensors_.contains(name); }
  const StoredTensor& at(const std::string& name) const;

 private:
  Safetensors() = default;

  std::filesystem::path listing_;  // the file that should name every tensor
  StoredTensors tensors_;
};

}  // namespace hysparse
