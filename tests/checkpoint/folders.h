// Checkpoints that a test may edit.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"

namespace hysparse {

struct RawTensor {
  std::string name;
  std::string dtype;
  Dimensions dimensions;
  std::string bytes;
};

template <typename T>
std::string raw_bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// A temporary folder, empty or a copy of one under tests/data.
class Folder {
 public:
  explicit Folder(const std::string& original = "");
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  std::string path(const std::string& file = "") const { return root_ / file; }
  std::string read(const std::string& file) const;
  void write(const std::string& file, const std::string& bytes) const;

  // Sets the members of a JSON object in config.json.
  void configure(const std::string& members) const;

  std::vector<RawTensor> tensors() const;
  void write_tensors(const std::vector<RawTensor>& tensors,
                     const std::string& file = "model.safetensors") const;
  void write_safetensors(const std::string& header, const std::string& data,
                         const std::string& file = "model.safetensors") const;

  Plan plan() const { return describe_model(path()).plan; }

 private:
  std::filesystem::path root_;
};

// The message of the Error that the action throws, which must be one line; empty if it throws none.
std::string error_of(const std::function<void()>& action);

// The same for describing a folder and reading all its tensors.
std::string load_error(const Folder& folder);

// Every tensor of a folder's plan.
std::vector<Matrix> read_all(const std::string& folder);

}  // namespace hysparse
