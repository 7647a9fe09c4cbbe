// Copying a checkpoint with some of its matrices in another form.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/tensor_store.h"
#include "compress/compressed_tensors.h"
#include "hysparse/quantize.h"

namespace hysparse {

// One stored matrix, and the weights that its rows become. Fused experts become many.
struct Conversion {
  TensorPart source;
  std::vector<NewWeight> weights;
  std::function<Matrix(const Matrix& source)> make;  // the one weight, if more than its format changes
};

// Refuses a model that is already quantised or pruned.
TensorStore open_original_weights(const std::string& model);

// Transformers expects one size of group throughout, so this takes the largest that suits every matrix.
WeightFormats with_common_group(const Plan& plan, WeightFormats formats);

std::vector<Conversion> plan_quantization(const TensorStore& store, const Plan& plan,
                                          const WeightFormats& formats);

// A folder that takes its name only once it is complete.
class DraftCheckpoint {
 public:
  explicit DraftCheckpoint(std::string output);
  DraftCheckpoint(const DraftCheckpoint&) = delete;
  DraftCheckpoint& operator=(const DraftCheckpoint&) = delete;
  ~DraftCheckpoint();

  // `config` gets a quantization_config if it needs one.
  void publish(const std::string& model, const TensorStore& store, const Json& config,
               const std::vector<Conversion>& conversions, const QuantizeProgress& progress) const;

 private:
  std::string output_;
  std::filesystem::path target_;
  std::filesystem::path draft_;
  int lock_ = -1;
};

}  // namespace hysparse
