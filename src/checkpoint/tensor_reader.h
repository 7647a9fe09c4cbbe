#pragma once

#include <memory>

#include "checkpoint/family.h"
#include "plan/tensors.h"

namespace hysparse {

// Finds a plan's tensors in a model's files.
class TensorReader {
 public:
  virtual ~TensorReader() = default;

  virtual const ModelConfig& config() const = 0;
  virtual const StoredTensors& stored() const = 0;

  // Whether the files have a head that is not a copy of the embeddings, and a drafter.
  virtual bool has_own_head(const Plan& plan) const = 0;
  virtual bool has_drafter() const = 0;

  // Checks that it is there, whole and of the right shape.
  virtual StoredMatrix open(const TensorSpec& tensor) const = 0;
  // Called once all are opened. Refuses what would change the model, but was never asked for.
  virtual void check_unused() const {}
};

}  // namespace hysparse
