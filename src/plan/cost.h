// FLOPs and bytes, from the plan alone. Only products count: norms, softmax and selection do not.
#pragma once

#include <cstdint>
#include <vector>

#include "hysparse/cost.h"
#include "plan/demand.h"
#include "plan/tensors.h"

namespace hysparse {

class FlopCounter {
 public:
  explicit FlopCounter(const Plan& plan);

  // Of the rows at positions [begin, end) of a pass.
  double count(const Demand& demand, int32_t begin, int32_t end) const;

 private:
  struct Read {
    double per_key = 0;
    double key_limit = 0;
  };
  struct Layer {
    Stages<double> per_row;
    std::vector<Read> reads;
  };
  std::vector<Layer> layers_;
  double per_output_ = 0;
};

// Of one position in all the growing caches, or in all the window caches.
int64_t growing_entry_bytes(const Plan& plan, DType type);
int64_t window_entry_bytes(const Plan& plan, DType type);

int64_t cache_bytes(const Plan& plan, DType type, int64_t context);

int64_t matrix_bytes(MatrixShape shape, MatrixFormat format);

// Weights that `formats` leaves alone count as bf16.
Cost cost_of(const Plan& plan, int32_t context, DType cache_type, const WeightFormats& formats);

// The same shape, with every layer attending to a growing cache of its own.
Plan with_full_attention(const Plan& plan);

}  // namespace hysparse
