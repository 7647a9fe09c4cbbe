#include "hysparse/quantize.h"

#include "checkpoint/checkpoint.h"
#include "compress/rewrite.h"

namespace hysparse {

void quantize_checkpoint(const std::string& model, const std::string& output, const WeightFormats& formats,
                         const QuantizeProgress& progress) {
  const Plan plan = Checkpoint(model, describe_model(model).plan).plan();
  const TensorStore store = open_original_weights(model);
  if (!store.config().family->extra_file.empty()) {
    fail(ErrorKind::invalid_argument, "the family ", store.config().family->model_type,
         " has no compressed-tensors layout; quantise it on loading instead");
  }
  const std::vector<Conversion> conversions =
      plan_quantization(store, plan, with_common_group(plan, formats));
  if (conversions.empty()) {
    fail(ErrorKind::invalid_argument, "these formats quantise none of the weights of ", model);
  }
  DraftCheckpoint(output).publish(model, store, store.config().whole, conversions, progress);
}

}  // namespace hysparse
