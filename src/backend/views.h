// What operations read and write. Pointers are into the back end's own memory unless marked as the host's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "base/matrix.h"

namespace hysparse {

// A dense row-major block of activations.
struct Rows {
  void* data = nullptr;
  DType type = DType::f32;
  int rows = 0;
  int cols = 0;

  explicit operator bool() const { return data != nullptr; }
  void* row(int64_t index) const { return static_cast<std::byte*>(data) + bytes_of(type, index * cols); }
  Rows slice(int first, int count) const { return {row(first), type, count, cols}; }
  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

constexpr int32_t kPageSlots = 64;
constexpr int32_t kNoSlot = -1;
constexpr int32_t kNoHeadPage = -1;

// One cache's entries, as [slot, head, dim]. A slot that holds no entry may hold anything, NaN too.
//
// Where heads can freeze, pages differ in the heads that they hold. All growing caches then share one array
// [head page, slot of the page, dim], and tables of [page, head] say which head page has what.
struct CacheView {
  void* keys = nullptr;
  void* values = nullptr;
  DType type = DType::f32;  // the back end's `cache_type`, or fp8 with a scale of one
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int64_t slots = 0;  // of all head pages together, if there are any
  const int32_t* head_pages = nullptr;
  const int32_t* recent_head_pages =
      nullptr;               // of window slots, where its frozen heads keep their recent tokens
  int head_page_stride = 0;  // from one page's head pages to the next's

  // Where an entry lies, in units of its `dim`; negative if the page lacks the head.
  constexpr int64_t entry(int64_t slot, int head) const {
    return head_pages != nullptr ? entry_in(head_pages, slot, head) : slot * heads + head;
  }
  constexpr int32_t entry_in(const int32_t* table, uint32_t slot, int head) const {
    return table[int64_t{slot / kPageSlots} * head_page_stride + head] * kPageSlots +
           static_cast<int32_t>(slot % kPageSlots);
  }
};

// Consecutive rows that hold consecutive positions of one sequence, unless Spans::positions says otherwise.
struct Span {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t first_position = 0;
  int32_t window_start = 0;                // windows are cut off before it
  const int32_t* growing_slots = nullptr;  // position p is in slot growing_slots[p]...
  const int32_t* window_slots = nullptr;   // ...and in window caches, in window_slots[p - window_start]
  const uint64_t* frozen_heads = nullptr;  // for each layer, a bit for each KV head; see FrozenReads
};

// The spans that cover an operation's rows, in the rows' order.
struct Spans {
  const Span* data = nullptr;
  // The host's copy. A replayed step has other positions and tables than this, but the same rows, so a
  // launch may depend only on `first_row`, `rows` and `context_bound`.
  std::span<const Span> host;
  int32_t context_bound = 0;  // no row's position reaches this
  // Of each row, once some have left. Within a span they ascend from `first_position`, with gaps.
  const int32_t* positions = nullptr;
};

// One sublayer's recurrent state in each slot.
struct StateView {
  float* data = nullptr;
  int64_t stride = 0;

  constexpr float* at(int32_t slot) const { return slot == kNoSlot ? nullptr : data + slot * stride; }
};

// After so many rows of a scan, the state goes to this slot, which no scan reads and no other stop writes.
struct Stop {
  int32_t rows = 0;
  int32_t slot = 0;
};

// Consecutive positions of one sequence, which a recurrent sublayer takes in order.
struct Scan {
  int32_t first = 0;  // its rows are Scans::rows[first...]
  int32_t rows = 0;
  int32_t source = kNoSlot;  // the state before them, or zeros
  int32_t stop_count = 0;
  const Stop* stops = nullptr;  // ascending; the last one is at the end
};

// The scans that cover an operation's rows, the longest first.
struct Scans {
  const Scan* data = nullptr;
  // The host's copy. Those of up to kReplayedRows may be replayed with other sources and stops.
  std::span<const Scan> host;
  const int32_t* rows = nullptr;

  static constexpr int kReplayedRows = 8;
};

// For each row and KV head, the slots that sparse reads attend to, in any order.
struct SelectionView {
  int32_t* slots = nullptr;   // [row, kv head, capacity]
  int32_t* counts = nullptr;  // [row, kv head]
  int capacity = 0;
  // If not 0, so many consecutive rows of a span share each list, which ends with their own entries, in
  // order. None of them sees a later one. A power of two.
  int tile = 0;

  constexpr int rows_per_list() const { return tile > 0 ? tile : 1; }
};

enum class WeightUse {
  product,
  table,    // rows are looked up, and it may serve in products too
  gate_up,  // of a gated FFN: in each matrix, the gate's rows and then as many of the up projection
  // The two matrices of a dense FFN that may be given a NeuronSkipping with groups of 1, or of 16. They serve
  // without one too, from the same single copy.
  gate_up_by_neuron,
  down_by_neuron,
  gate_up_by_group,
  down_by_group,
};

constexpr bool is_gate_up(WeightUse use) {
  return use == WeightUse::gate_up || use == WeightUse::gate_up_by_neuron ||
         use == WeightUse::gate_up_by_group;
}

constexpr bool is_for_skipping(WeightUse use) {
  return use == WeightUse::gate_up_by_neuron || use == WeightUse::gate_up_by_group ||
         use == WeightUse::down_by_neuron || use == WeightUse::down_by_group;
}

// A matrix in the layout that its back end prefers.
class Weight {
 public:
  Weight(MatrixShape shape, MatrixFormat format) : shape_(shape), format_(format) {}
  virtual ~Weight() = default;

  const MatrixShape& shape() const { return shape_; }
  const MatrixFormat& format() const { return format_; }

 private:
  MatrixShape shape_;
  MatrixFormat format_;
};

}  // namespace hysparse
