// A LoRA adapter, as PEFT saves it, or a student's tensors.
#pragma once

#include "checkpoint/family.h"

namespace hysparse {

// What is added to a matrix: up · down.
struct LowRank {
  Matrix down;  // [rank, cols]
  Matrix up;    // [rows, rank]
};

class Adapter {
 public:
  // Checks that each of its tensors belongs to one of the plan's. `model` must outlive it.
  Adapter(const std::filesystem::path& folder, const ModelConfig& model,
          const std::vector<TensorSpec>& tensors);
  Adapter(Json settings, Safetensors files, const ModelConfig& model, const std::vector<TensorSpec>& tensors);

  bool changes(const std::string& name) const { return changes_.contains(name); }
  bool replaces(const std::string& name) const { return changes(name) && changes_.at(name).whole != nullptr; }
  // Whether it changes the tensor, and only so.
  bool adds_low_rank(const TensorSpec& tensor) const;
  LowRank low_rank(const TensorSpec& tensor) const;
  // The changed tensor, in f32.
  Matrix merged(const TensorSpec& tensor, const Matrix& base) const;

  bool is_peft() const { return settings_.has("peft_type"); }
  const Json& settings() const { return settings_; }
  const StoredTensors& stored() const { return files_.all(); }

 private:
  struct Change {
    TensorSource source;
    const StoredTensor* whole = nullptr;  // replaces the tensor
    const StoredTensor* down = nullptr;
    const StoredTensor* up = nullptr;
    const StoredTensor* magnitudes = nullptr;  // of DoRA
    const StoredTensor* bias = nullptr;        // added to a bias
    bool transposed = false;                   // as for embeddings
    int rank = 0;
    float scale = 1;
  };

  float scale_of(const std::string& module, int64_t rank) const;
  // Only a student's tensors in 8 bits have them.
  const StoredTensor* row_scales_of(const StoredTensor& tensor) const;
  Matrix matrix_from(const StoredTensor& tensor, MatrixShape shape, bool transposed = false,
                     float scale = 1) const;
  LowRank factors_of(const Change& change, MatrixShape stored) const;

  Json settings_;
  Safetensors files_;
  std::map<std::string, Change> changes_;
};

}  // namespace hysparse
