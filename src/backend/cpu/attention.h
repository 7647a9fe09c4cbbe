#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/cpu/pool.h"
#include "backend/cpu/selection.h"
#include "backend/operations.h"

namespace hysparse::cpu {

// Cuts attention into blocks of rows, and into pieces of their keys when there are too few blocks for the
// threads. Blocks go in batches whose tile maxima fit a fixed workspace.
class Attention {
 public:
  Attention(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool), workers_(pool.size()) {}

  void run(const AttendSelect& op);

 private:
  struct Block {
    AttentionTask task;
    int first_row = 0;
    bool selects = false;
    int64_t maxima_start = 0;
    int first_piece = 0;
    int pieces = 1;
  };

  struct Piece {
    int block;
    int first_key;
    int keys;
  };

  struct alignas(64) Worker {
    Scratch<float> tiles;
    Scratch<float> softmax;
    Scratch<float> gates;
    Selector selector;
  };

  void add_span(const Span& span);
  int position_of(const Span& span, int offset) const;
  Block make_block(const Span& span, int offset, int tokens, int kv_head) const;
  void run_batch();
  void cut_pieces();
  void run_piece(int index, Worker& worker);
  Softmax softmax_at(float* memory) const;
  Softmax merge_pieces(const Block& block) const;
  void finish(const Block& block, const Softmax& softmax, Worker& worker) const;
  SelectionPlan plan_for(int row, int64_t kv_head) const;
  void select();
  void score_blocks();
  void select_pooled();

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<Worker> workers_;

  const AttendSelect* op_ = nullptr;
  int heads_ = 0;  // that share a KV head
  std::vector<Block> blocks_;
  std::vector<Piece> pieces_;
  int64_t maxima_size_ = 0;  // of the batch
  int padded_pairs_ = 0;     // of its largest block
  int64_t softmax_size_ = 0;
  Scratch<float> maxima_;
  Scratch<float> partial_softmaxes_;
  Scratch<float> normalisers_;  // [row, query head]
  int64_t row_blocks_ = 0;
  Scratch<float> block_scores_;  // [row, KV head, row_blocks_], for a pooled selection
};

}  // namespace hysparse::cpu
