// The table of a plan's tensors. Names are those of a HySparse checkpoint; other families translate them.
#pragma once

#include <string>
#include <vector>

#include "base/matrix.h"
#include "hysparse/options.h"
#include "plan/plan.h"

namespace hysparse {

enum class TensorRole {
  norm,       // a vector near one
  vector,     // biases, sinks and the streams' mixing weights: always f32
  embedding,  // a matrix whose rows are looked up
  control,    // a small matrix that is never quantised: routers and head gates
  dense,
  experts,
};

struct TensorSpec {
  std::string name;
  TensorRole role = TensorRole::dense;
  MatrixShape shape;      // a vector is one row
  bool optional = false;  // zeros if the checkpoint lacks it
};

std::vector<TensorSpec> tensors_of(const Plan& plan);

std::string layer_prefix(int layer);

// The format that `formats` asks for this tensor, or `stored` if it leaves the tensor alone.
MatrixFormat format_for(const TensorSpec& tensor, const WeightFormats& formats, MatrixFormat stored);

}  // namespace hysparse
