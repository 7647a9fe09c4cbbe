// A family is a translation of its config.json and its tensors' names. It has no arithmetic of its own.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/json.h"
#include "checkpoint/stored_matrix.h"
#include "plan/plan.h"
#include "plan/tensors.h"

namespace hysparse {

// The plan's tensor is the stored one times `scale`, plus `offset`.
struct TensorSource {
  std::string name;  // empty if nothing is stored, which reads as zeros
  float scale = 1;
  float offset = 0;
  FusedHeads fused;
  std::string factor;  // another stored tensor, which gets the same `offset` and then multiplies this one
  // If the stored shape is not the plan's: what it is, and how to get the plan's tensor from it.
  MatrixShape stored_shape;
  // That of a projection only moves rows, of any length.
  std::function<Matrix(const Matrix&)> rearrange;

  MatrixShape shape_for(const TensorSpec& tensor) const { return rearrange ? stored_shape : tensor.shape; }
  Matrix apply(Matrix matrix) const;
  // The plan's tensor, from the stored matrices that go into it.
  StoredMatrix applied_to(std::vector<StoredMatrix> parts, MatrixShape shape) const;
};

struct Family {
  std::string_view model_type;
  std::string_view models;  // for people
  Plan (*translate)(const Json& config);
  TensorSource (*locate)(const Json& config, const TensorSpec& tensor) = nullptr;  // if names differ
  std::string_view defaults = "{}";  // JSON: the values of keys that published configs leave out
  std::string_view extra_file;       // a safetensors file that no index lists
};

std::span<const Family> families();

// A config.json, with the family that reads it.
struct ModelConfig {
  Json whole;
  Json text;  // the language model's part, which is the whole unless the model also sees or hears
  const Family* family = nullptr;

  explicit ModelConfig(const Json& config);

  TensorSource locate(const TensorSpec& tensor) const {
    return family->locate != nullptr ? family->locate(text, tensor) : TensorSource{tensor.name};
  }
};

}  // namespace hysparse
