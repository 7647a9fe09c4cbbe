#pragma once

#include "backend/cuda/context.h"
#include "backend/operations.h"

namespace hysparse::cuda {

void round_entries(Context& context, const RoundEntries& op);
void index(Context& context, const Index& op);

// The rows [first_row, first_row + rows) of an Index, which lie in consecutive spans, and their working
// memory.
struct IndexBatch {
  Index op;
  int first_row = 0;
  int rows = 0;
  int first_span = 0;
  int spans = 0;
  DType type = DType::f32;    // of the next two
  void* queries = nullptr;    // [row, head of the plan, dim], rounded
  void* summaries = nullptr;  // [span, most_groups, dim]
  int most_groups = 0;
  float* scores = nullptr;  // [row, stride]
  int stride = 0;
  int32_t* best = nullptr;  // [row, tokens of the plan]
};

void round_queries(const Context& context, const IndexBatch& batch);
void summarise_groups(const Context& context, const IndexBatch& batch);
// Each scores what a row chooses from, and then chooses.
void fill_pools(const Context& context, const IndexBatch& batch);
void select_from_pools(const Context& context, const IndexBatch& batch);

}  // namespace hysparse::cuda
