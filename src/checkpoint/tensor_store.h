#pragma once

#include <string>
#include <vector>

#include "checkpoint/tensor_reader.h"

namespace hysparse {

// A stored matrix that goes into a plan's tensor.
struct TensorPart {
  std::string name;
  MatrixShape shape;
  FusedHeads fused;
};

// Experts as separate projections, `experts.N.gate_proj.weight` and so on, in the order of their rows.
std::vector<TensorPart> split_experts(const std::string& fused_name, MatrixShape shape);

// Finds a plan's tensors among a folder's.
class TensorStore final : public TensorReader {
 public:
  explicit TensorStore(const std::filesystem::path& folder);

  const ModelConfig& config() const override { return config_; }
  const StoredTensors& stored() const override { return files_.all(); }
  bool has_own_head(const Plan& plan) const override;
  bool has_drafter() const override;
  StoredMatrix open(const TensorSpec& tensor) const override;

  const Safetensors& files() const { return files_; }

  TensorSource source_of(const TensorSpec& tensor) const;
  std::vector<TensorPart> parts_of(const TensorSpec& tensor) const;  // none if nothing is stored
  StoredMatrix open(const TensorPart& part) const {
    return open_matrix(files_, scheme_, part.name, part.shape, part.fused);
  }

 private:
  ModelConfig config_;
  QuantizationScheme scheme_;
  Safetensors files_;
};

}  // namespace hysparse
