#pragma once

#include <optional>
#include <set>

#include "checkpoint/gguf/file.h"
#include "checkpoint/tensor_reader.h"

namespace hysparse::gguf {

// Finds a plan's tensors in a GGUF, and undoes what llama.cpp's converter did to them.
class Store final : public TensorReader {
 public:
  Store(const std::filesystem::path& path, Plan plan);

  const ModelConfig& config() const override { return config_; }
  const StoredTensors& stored() const override { return file_.tensors; }
  bool has_own_head(const Plan& /*plan*/) const override { return file_.has("output.weight"); }
  bool has_drafter() const override;
  StoredMatrix open(const TensorSpec& tensor) const override;
  void check_unused() const override;

 private:
  // The rows of a tensor that holds several matrices.
  struct Share {
    std::string name;
    int before = 0;
    int after = 0;
  };

  bool is(std::initializer_list<std::string_view> architectures) const;
  int layer_of(const std::string& name) const;
  std::string name_for(const std::string& original, int layer) const;
  Share share_for(const std::string& name, int layer) const;
  StoredMatrix open_rows(const Share& share, MatrixShape shape) const;
  StoredMatrix open_gate_up(const TensorSpec& tensor, int layer) const;
  StoredMatrix in_original_order(StoredMatrix stored, const std::string& name, int layer,
                                 MatrixShape shape) const;

  File file_;
  ModelConfig config_;
  Plan plan_;
  mutable std::set<std::string> used_;
};

}  // namespace hysparse::gguf
