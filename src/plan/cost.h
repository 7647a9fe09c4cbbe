// FLOPs and bytes, from the plan alone. Only products count: norms, softmax and selection do not.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "hysparse/cost.h"
#include "plan/demand.h"
#include "plan/policy.h"
#include "plan/tensors.h"

namespace hysparse {

constexpr int64_t kAllKeys = std::numeric_limits<int32_t>::max();

// Of one row.
struct LayerCost {
  struct Read {
    double multiplies = 0;  // for each key
    int64_t elements = 0;   // likewise
    int64_t most_keys = 0;
  };

  Stages<double> multiplies;
  std::vector<Read> reads;
};

std::vector<LayerCost> layer_costs(const Plan& plan);

// The sum of min(position + 1, limit) over positions below `end`.
double keys_read_before(double end, double limit);

class FlopCounter {
 public:
  explicit FlopCounter(const Plan& plan) : FlopCounter(plan, layer_costs(plan)) {}
  FlopCounter(const Plan& plan, std::vector<LayerCost> layers);

  // Of the rows at positions [begin, end) of a pass.
  double count(const Demand& demand, int32_t begin, int32_t end) const;

 private:
  std::vector<LayerCost> layers_;
  double per_output_ = 0;
};

// Of one position in all the growing caches, or in all the window caches.
int64_t growing_entry_bytes(const Plan& plan, DType type);
int64_t window_entry_bytes(const Plan& plan, DType type);
// Of one sequence's recurrent state, in all layers.
int64_t recurrent_bytes(const Plan& plan);

int64_t cache_bytes(const Plan& plan, DType type, int64_t context);

int64_t matrix_bytes(MatrixShape shape, MatrixFormat format);

using FormatOf = std::function<MatrixFormat(const TensorSpec&)>;
// The zeros of sparse weights count for nothing.
Cost cost_of(const Plan& plan, int32_t context, DType cache_type, const FormatOf& format_of,
             const Policy& policy = {});

// The same shape, with every layer attending to a growing cache of its own.
Plan with_full_attention(const Plan& plan);

}  // namespace hysparse
