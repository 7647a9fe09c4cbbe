#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/matrix.h"
#include "hysparse/request.h"
#include "plan/plan.h"
#include "plan/tensors.h"

namespace hysparse {

struct ModelDescription {
  Plan plan;
  std::vector<Token> eos_tokens;  // of config.json and generation_config.json together
};

// Translates a folder's config.json, a bare config.json or a preset. `rope_scaling` is JSON, or empty.
ModelDescription describe_model(const std::string& model, const std::string& rope_scaling = "");

// The memory-mapped tensors of a folder, under the names of plan/tensors.h.
class Checkpoint {
 public:
  // Checks that every tensor of the plan is there, whole and of the right shape.
  Checkpoint(const std::string& folder, const Plan& plan);
  ~Checkpoint();

  Matrix read(const TensorSpec& tensor) const;

  // Whether it stores an output matrix that is not a copy of the embeddings.
  bool has_own_head(const Plan& plan) const;

  // A hash of the configuration and of every tensor's bytes.
  uint64_t fingerprint() const;

 private:
  struct Files;
  std::unique_ptr<Files> files_;
};

}  // namespace hysparse
