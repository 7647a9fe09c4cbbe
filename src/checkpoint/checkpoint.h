#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/adapter.h"
#include "hysparse/request.h"
#include "plan/plan.h"
#include "plan/tensors.h"

namespace hysparse {

class TensorReader;

struct ModelDescription {
  Plan plan;
  std::vector<Token> eos_tokens;  // of config.json and generation_config.json together
};

// Translates a folder's config.json, a GGUF's settings, a bare config.json or a preset. `rope_scaling` is
// JSON, or empty.
ModelDescription describe_model(const std::string& model, const std::string& rope_scaling = "");

// The memory-mapped tensors of a folder or a GGUF, under the names of plan/tensors.h.
class Checkpoint {
 public:
  // Checks that every tensor of the plan is there, whole and of the right shape. `lora` is an adapter's
  // folder, and `student` that of one of the model's students, which changes the plan.
  Checkpoint(const std::string& model, Plan described, const std::string& lora = "",
             const std::string& student = "");
  ~Checkpoint();

  // With any adapter merged into it.
  Matrix read(const TensorSpec& tensor) const;
  // If an adapter only adds a low rank to a projection, the two can be kept apart.
  bool has_low_rank(const TensorSpec& tensor) const { return adapter_ && adapter_->adds_low_rank(tensor); }
  bool is_student() const { return adapter_ && !adapter_->is_peft(); }
  LowRank low_rank(const TensorSpec& tensor) const { return adapter_->low_rank(tensor); }
  Matrix read_base(const TensorSpec& tensor) const;
  // As far as that can be told without reading it, and with any low rank kept apart.
  MatrixFormat format_of(const TensorSpec& tensor) const;
  bool is_reordered(const TensorSpec& tensor) const { return tensors_.at(tensor.name).reordered; }

  // Fine-tunes often keep settings that their files no longer follow. As in Transformers, a stored head is
  // then used; and a drafter that was not saved is left out.
  const Plan& plan() const { return plan_; }

  // A hash of the configuration and of every tensor's bytes, an adapter's too.
  uint64_t fingerprint() const;
  // A hash of the last norm's weights and of any adapter. Training changes it, and no quantisation does.
  uint64_t norm_fingerprint() const;

 private:
  void add_adapter(const std::string& folder);
  void add_student(const std::string& folder);

  Plan plan_;
  std::unique_ptr<TensorReader> files_;
  std::map<std::string, StoredMatrix> tensors_;
  std::unique_ptr<Adapter> adapter_;
};

}  // namespace hysparse
