#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/kernels.h"
#include "plan/sublayers/attention.h"

namespace hysparse::cpu {

// One row and KV head, once its attention is done.
struct SelectionTask {
  SelectionPlan plan;
  const float* queries = nullptr;
  int heads = 0;
  float scale = 0;
  const float* normalisers = nullptr;  // [head]: the logarithm of each softmax's denominator
  KeyList keys;                        // every position up to the row's own
  const float* maxima = nullptr;       // [head, tiles], from attention
  int tiles = 0;
  int leading = 0;  // as in SelectionBudget
};

// One list of a pooled selection.
struct PooledTask {
  SelectionPlan plan;
  const float* scores = nullptr;  // of each block: so many arrays, so far apart, that add up
  int addends = 0;
  int64_t stride = 0;
  const int32_t* slots = nullptr;  // of each position
  int position = 0;                // of the first of the rows that it serves
  int rows = 0;
};

// Exact top-k selection on one thread. It scores again only the tiles whose maxima leave them a chance.
class Selector {
 public:
  // These return how many slots they wrote.
  int select_pooled(const PooledTask& task, int32_t* slots);
  int select(const Kernels& kernels, const SelectionTask& task, int32_t* slots);

 private:
  void list_promising(const SelectionTask& task, int candidates);
  void score_blocks(const Kernels& kernels, const SelectionTask& task);

  std::vector<float> scores_;
  std::vector<int32_t> best_;
  std::vector<int32_t> ranks_;
  std::vector<int32_t> positions_;  // that are scored again; then, the blocks that they fall in
  std::vector<int32_t> slots_;
  Scratch<float> scratch_;
};

}  // namespace hysparse::cpu
