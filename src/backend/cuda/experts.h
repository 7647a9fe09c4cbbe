// The bookkeeping around the experts' products. None of it leaves the device.
#pragma once

#include "backend/cuda/products/multiplication.h"

namespace hysparse::cuda {

void choose_experts(Context& context, const Route& op, const Rows& logits);

struct Groupings {
  Grouping gate_up;
  Grouping down;
};

// Sorts the rows' choices by expert, and afterwards adds up each row's results.
class ExpertSorter {
 public:
  // Claims its arrays in the layout, whose memory the other calls are given.
  ExpertSorter(Layout& layout, const FeedForward& op, int rows_in_batch);

  Groupings sort(Context& context, void* memory) const;
  // Adds the weighted results, which are in sorted order, to the dense FFN's output if there is one.
  void combine(Context& context, void* memory, const Rows& results) const;

 private:
  const FeedForward& op_;
  int rows_in_batch_;
  int experts_;
  int choices_;
  int batch_bound_;
  int64_t counts_;  // for each expert; then the number of batches, and each product's claims
  int64_t batches_;
  int64_t places_;  // of each choice
  int64_t input_rows_;
};

}  // namespace hysparse::cuda
