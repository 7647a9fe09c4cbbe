// Which tokens selection scores for one row and KV head.
#pragma once

#include "backend/cuda/attention/problem.h"
#include "backend/cuda/lanes.cuh"

namespace hysparse::cuda::attention {

// The scored tokens are the chosen whole segments in order, then the candidates after the last whole one.
struct Candidates {
  int row;
  int kv_head;
  const int32_t* slots;  // of each position
  int position;
  int count;
  int blocks;  // to choose
  int segment;
  int whole_segments;
  int chosen_segments;
  int scored;
  const int32_t* best_segments;

  // `unit` counts the problem's rows and their KV heads.
  __device__ Candidates(const Problem& p, const Selecting& s, int unit)
      : row(p.first_row + unit / p.cache.heads), kv_head(unit % p.cache.heads), segment(s.segment) {
    int low = 0;
    for (int high = p.span_count - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (p.spans[middle].first_row <= row) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    const Span span = p.spans[low];
    slots = span.growing_slots;
    position = p.positions != nullptr ? p.positions[row] : span.first_position + row - span.first_row;
    blocks = s.budget.wanted != nullptr ? budget_of(p, s) : s.blocks;
    count = max(0, position + 1 - s.plan.recent);
    whole_segments = count / segment;
    const bool ranked = s.best_segments != nullptr && whole_segments > blocks;
    chosen_segments = ranked ? blocks : whole_segments;
    best_segments = ranked ? s.best_segments + int64_t{unit} * s.blocks : nullptr;
    scored = chosen_segments * segment + count % segment;
  }

  __device__ int budget_of(const Problem& p, const Selecting& s) const {
    float wanted = s.budget.wanted[row];
    if (s.budget.entropy_weight != 0) {
      const float* entropies = p.entropies + int64_t{row} * p.heads + kv_head * p.group;
      float sum = 0;
      for (int member = 0; member < p.group; ++member) sum += entropies[member];
      wanted *= 1 + s.budget.entropy_weight * (2 * sum / p.group - 1);
    }
    return min(max(static_cast<int>(roundf(wanted)), s.budget.least), s.blocks);
  }

  __device__ int slot_of_scored(int index) const {
    if (best_segments == nullptr) return slots[index];
    const int place = index / segment;
    const int number = place < chosen_segments ? best_segments[place] : whole_segments;
    return slots[number * segment + index % segment];
  }
};

constexpr int units_of(const Problem& p) { return (p.end_row - p.first_row) * p.cache.heads; }

}  // namespace hysparse::cuda::attention
