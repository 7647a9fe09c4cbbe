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

class TensorStore;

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
  Checkpoint(const std::string& folder, Plan described);
  ~Checkpoint();

  Matrix read(const TensorSpec& tensor) const;

  // Fine-tunes often keep settings that their files no longer follow. As in Transformers, a stored head is
  // then used; and a drafter that was not saved is left out.
  const Plan& plan() const { return plan_; }

  // A hash of the configuration and of every tensor's bytes.
  uint64_t fingerprint() const;

 private:
  bool has_own_head() const;

  Plan plan_;
  std::unique_ptr<TensorStore> files_;
};

}  // namespace hysparse
