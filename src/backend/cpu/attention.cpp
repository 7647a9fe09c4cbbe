#include "backend/cpu/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "backend/cpu/ranking.h"
#include "backend/cpu/rows.h"

namespace hysparse::cpu {
namespace {

constexpr int kBlockPairs = 256;  // enough that gathering the keys costs little
constexpr int kMostTokens = 64;
constexpr int kFewPairs = 8;  // up to which tokens are better taken one at a time
constexpr int kAttentionTasksPerThread = 4;
constexpr int kLeastPieceKeys = 2 * kKeyTile;
constexpr int64_t kMaximaFloats = int64_t{8} << 20;

// A pair's moment, had its scores been taken from a higher peak than its own.
float moment_about(const Softmax& softmax, int64_t pair, float peak) {
  const float fall = softmax.peaks[pair] - peak;
  const float decay = std::exp(fall);
  return decay > 0 ? (softmax.moments[pair] + softmax.masses[pair] * fall) * decay : 0;
}

// Without a sink, `sink` is kNever.
float entropy_of(const Softmax& softmax, int64_t pair, float sink) {
  const float peak = std::max(softmax.peaks[pair], sink);
  const float sunk = std::exp(sink - peak);
  const float mass = softmax.masses[pair] * std::exp(softmax.peaks[pair] - peak) + sunk;
  const float moment = moment_about(softmax, pair, peak) + (sunk > 0 ? sunk * (sink - peak) : 0);
  return mass == 0 ? 0 : std::log(mass) - moment / mass;
}

int keys_seen(const AttentionTask& task, int token) {
  const int end = std::min(task.keys.count, task.last_visible + task.shift(token) + 1);
  return end - std::max(0, task.first_visible + task.shift(token) - task.keys.leading);
}

}  // namespace

void Attention::run(const AttendSelect& op) {
  const CacheView& cache = op.attend.cache;
  op_ = &op;
  heads_ = op.attend.queries.cols / cache.key_dim / cache.heads;
  blocks_.clear();
  maxima_size_ = 0;
  normalisers_.reserve(int64_t{op.rows} * heads_ * cache.heads);
  row_blocks_ = op.attend.spans.context_bound / kPooledBlock;
  if (op.pooling.rows > 0) block_scores_.reserve(int64_t{op.rows} * cache.heads * row_blocks_);
  for (const Span& span : op.attend.spans.host) add_span(span);
  run_batch();
  if (op.pooling.rows > 0) select_pooled();
}

void Attention::add_span(const Span& span) {
  const Attend& op = op_->attend;
  const int rows = std::min(span.rows, op.queries.rows - span.first_row);
  if (rows <= 0) return;
  const bool selects = span.first_row < op_->rows;
  int64_t most = rows * heads_ <= kFewPairs ? 1 : kBlockPairs / heads_;
  if (op.selection.slots != nullptr) most = std::min<int64_t>(most, op.selection.rows_per_list());
  if (selects)
    most = std::min(most, kMaximaFloats / heads_ / ceil_div(position_of(span, rows - 1) + 1, kMaximaTile));
  const auto step = static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(most, 1, kMostTokens)));
  for (int kv_head = 0; kv_head < op.cache.heads; ++kv_head) {
    for (int offset = 0; offset < rows; offset += step) {
      Block block = make_block(span, offset, std::min(step, rows - offset), kv_head);
      if (selects) {
        block.selects = true;
        block.task.tiles = ceil_div(block.task.keys.count, kMaximaTile);
        block.task.maxima_token_stride = int64_t{block.task.tiles} * heads_;
        const int64_t size = block.task.maxima_token_stride * block.task.tokens;
        if (maxima_size_ + size > kMaximaFloats) run_batch();
        block.maxima_start = maxima_size_;
        maxima_size_ += size;
      }
      blocks_.push_back(block);
    }
  }
}

int Attention::position_of(const Span& span, int offset) const {
  const int32_t* positions = op_->attend.spans.positions;
  return positions != nullptr ? positions[span.first_row + offset] : span.first_position + offset;
}

Attention::Block Attention::make_block(const Span& span, int offset, int tokens, int kv_head) const {
  const Attend& op = op_->attend;
  const int row = span.first_row + offset;
  const int position = position_of(span, offset);
  const int end = position_of(span, offset + tokens - 1) + 1;
  AttentionTask task{.queries = static_cast<const float*>(op.queries.row(row)) +
                                int64_t{kv_head} * heads_ * op.cache.key_dim,
                     .token_stride = op.queries.cols,
                     .tokens = tokens,
                     .heads = heads_,
                     .scale = op.scale,
                     .keys = {&op.cache, kv_head, span.growing_slots, end},
                     .first_visible = position - end,
                     .last_visible = position,
                     .squared = op.squared,
                     .positions = op.spans.positions != nullptr ? op.spans.positions + row : nullptr};
  if (op.selection.slots != nullptr) {
    const int rows = op.selection.rows_per_list();
    const int64_t list = int64_t{row / rows} * op.cache.heads +
                         (op.selection_heads != nullptr ? op.selection_heads[kv_head] : kv_head);
    task.keys.slots = op.selection.slots + list * op.selection.capacity;
    task.last_visible = op.selection.counts[list] - rows + row % rows;
    task.keys.count = task.last_visible + tokens;
  } else if (op.window != 0) {
    const int first = std::max(span.window_start, position - op.window + 1);
    task.keys.slots = span.window_slots + (first - span.window_start);
    task.keys.count -= first;
    task.first_visible = position - op.window + 1 - first;
    task.last_visible -= first;
  } else if (op.frozen.recent > 0 && (span.frozen_heads[op.frozen.layer] >> kv_head & 1) != 0) {
    const int first_recent = position - op.frozen.recent + 1;
    const int cut = op.cache.recent_head_pages != nullptr ? span.window_start : 0;
    const int gap = std::max(0, std::max(first_recent, cut) - op.frozen.first);
    const int later = std::min(op.frozen.first + gap, end);
    task.keys.leading = op.frozen.first;
    task.keys.later_slots = op.cache.recent_head_pages != nullptr
                                ? span.window_slots + (later - span.window_start)
                                : span.growing_slots + later;
    task.keys.count -= gap;
    task.first_visible = first_recent - gap;
    task.last_visible -= gap;
  }
  return {task, row};
}

void Attention::run_batch() {
  if (blocks_.empty()) return;
  cut_pieces();
  const bool cut = pieces_.size() > blocks_.size();
  if (cut) partial_softmaxes_.reserve(softmax_size_ * std::ssize(pieces_));
  maxima_.reserve(maxima_size_);
  pool_.run(static_cast<int>(pieces_.size()),
            [&](int index, int worker) { run_piece(index, workers_[worker]); });
  if (cut) {
    const int64_t elements =
        int64_t{blocks_[0].pieces} * blocks_[0].task.tokens * heads_ * op_->attend.cache.value_dim;
    pool_.for_rows(static_cast<int>(blocks_.size()), elements, [&](int index, int worker) {
      if (blocks_[index].pieces > 1) finish(blocks_[index], merge_pieces(blocks_[index]), workers_[worker]);
    });
  }
  if (maxima_size_ > 0) op_->pooling.rows > 0 ? score_blocks() : select();
  blocks_.clear();
  maxima_size_ = 0;
}

void Attention::cut_pieces() {
  int64_t work = 0;
  int tokens = 0;
  for (const Block& block : blocks_) {
    work += int64_t{block.task.tokens} * block.task.keys.count;
    tokens = std::max(tokens, block.task.tokens);
  }
  padded_pairs_ = round_up(tokens * heads_, kPanelWidth);
  softmax_size_ = int64_t{padded_pairs_} * (3 + round_up(op_->attend.cache.value_dim, kPanelWidth));
  // Every piece of a batch that is cut has its own softmax, so a batch of many blocks is left whole.
  const int tasks = kAttentionTasksPerThread * pool_.size();
  const bool whole = pool_.size() == 1 || std::ssize(blocks_) >= int64_t{4} * tasks;
  const int64_t piece_work = whole ? work : ceil_div(work, tasks);
  pieces_.clear();
  for (int index = 0; index < std::ssize(blocks_); ++index) {
    Block& block = blocks_[index];
    const int keys = block.task.keys.count;
    const int64_t wanted = int64_t{block.task.tokens} * keys / std::max<int64_t>(piece_work / 2, 1);
    const auto pieces = static_cast<int>(std::min<int64_t>(whole ? 1 : wanted, keys / kLeastPieceKeys));
    const int step = round_up(ceil_div(std::max(keys, 1), std::max(pieces, 1)), kKeyTile);
    block.first_piece = static_cast<int>(pieces_.size());
    block.pieces = ceil_div(std::max(keys, 1), step);
    for (int piece = 0; piece < block.pieces; ++piece) {
      pieces_.push_back({index, piece * step, std::min(step, keys - piece * step)});
    }
  }
}

Softmax Attention::softmax_at(float* memory) const {
  return {memory, memory + padded_pairs_, memory + ptrdiff_t{3} * padded_pairs_,
          round_up(op_->attend.cache.value_dim, kPanelWidth),
          op_->attend.entropies ? memory + ptrdiff_t{2} * padded_pairs_ : nullptr};
}

void Attention::run_piece(int index, Worker& worker) {
  const Piece& piece = pieces_[index];
  const Block& block = blocks_[piece.block];
  AttentionTask task = block.task;
  task.keys.slots += piece.first_key;
  task.keys.count = piece.keys;
  task.keys.leading -= piece.first_key;
  task.first_visible -= piece.first_key;
  task.last_visible -= piece.first_key;
  if (block.selects) task.maxima = maxima_.data() + block.maxima_start + piece.first_key / kMaximaTile;
  const Softmax softmax = softmax_at(block.pieces == 1 ? worker.softmax.reserve(softmax_size_)
                                                       : partial_softmaxes_.data() + index * softmax_size_);
  kernels_.attend(task, softmax, worker.tiles);
  if (block.pieces == 1) finish(block, softmax, worker);
}

Softmax Attention::merge_pieces(const Block& block) const {
  const auto softmax_of = [&](int piece) {
    return softmax_at(partial_softmaxes_.data() + (block.first_piece + piece) * softmax_size_);
  };
  const int dim = op_->attend.cache.value_dim;
  const Softmax merged = softmax_of(0);
  for (int piece = 1; piece < block.pieces; ++piece) {
    const Softmax part = softmax_of(piece);
    for (int64_t pair = 0; pair < int64_t{block.task.tokens} * heads_; ++pair) {
      const float peak = std::max(merged.peaks[pair], part.peaks[pair]);
      const float kept = std::exp(merged.peaks[pair] - peak);
      const float added = std::exp(part.peaks[pair] - peak);
      float* sums = merged.sums + pair * merged.stride;
      kernels_.scale(sums, kept, nullptr, dim, sums);
      kernels_.add_scaled(part.sums + pair * part.stride, added, dim, sums);
      if (merged.moments != nullptr) {
        merged.moments[pair] = moment_about(merged, pair, peak) + moment_about(part, pair, peak);
      }
      merged.masses[pair] = merged.masses[pair] * kept + part.masses[pair] * added;
      merged.peaks[pair] = peak;
    }
  }
  return merged;
}

// Normalises, with the sink, and gates.
void Attention::finish(const Block& block, const Softmax& softmax, Worker& worker) const {
  const Attend& op = op_->attend;
  const int dim = op.cache.value_dim;
  const int64_t first_head = int64_t{block.task.keys.head} * heads_;
  const int gate_width = op.gates.cols == op.output.cols ? dim : 1;
  float* gates = worker.gates.reserve(int64_t{heads_} * gate_width);
  for (int token = 0; token < block.task.tokens; ++token) {
    const int64_t row = block.first_row + token;
    if (op.gates) {
      kernels_.sigmoid(op.gates.as<float>() + row * op.gates.cols + first_head * gate_width,
                       heads_ * gate_width, gates);
    }
    for (int64_t head = 0; head < heads_; ++head) {
      const int64_t pair = int64_t{token} * heads_ + head;
      if (op.entropies) {
        row_of(op.entropies, row)[first_head + head] =
            entropy_of(softmax, pair, op.sinks != nullptr ? op.sinks[first_head + head] : kNever) /
            std::log(static_cast<float>(std::max(2, keys_seen(block.task, token))));
      }
      float mass = softmax.masses[pair];
      if (op.sinks != nullptr) mass += std::exp(op.sinks[first_head + head] - softmax.peaks[pair]);
      if (block.selects) {
        normalisers_.data()[row * heads_ * op.cache.heads + first_head + head] =
            op.squared ? 0 : softmax.peaks[pair] + std::log(mass);
      }
      const float factor = mass == 0 ? 0 : (op.gates && gate_width == 1 ? gates[head] : 1) / mass;
      float* sums = softmax.sums + pair * softmax.stride;
      float* output = op.output.as<float>() + row * op.output.cols + (first_head + head) * dim;
      kernels_.scale(sums, factor, gate_width > 1 ? gates + head * dim : nullptr, dim,
                     op.accumulate ? sums : output);
      if (op.accumulate) kernels_.add_scaled(sums, 1, dim, output);
    }
  }
}

SelectionPlan Attention::plan_for(int row, int64_t kv_head) const {
  const SelectionBudget& budget = op_->budget;
  SelectionPlan plan = op_->plan;
  if (budget.wanted == nullptr) return plan;
  double wanted = budget.wanted[row];
  if (budget.entropy_weight != 0) {
    const float* entropies = row_of(op_->attend.entropies, row) + kv_head * heads_;
    wanted *=
        1 + budget.entropy_weight * (2 * std::accumulate(entropies, entropies + heads_, 0.0) / heads_ - 1);
  }
  // fmin turns a NaN into the plan's number.
  plan.tokens = static_cast<int>(std::fmax(std::fmin(std::round(wanted), plan.tokens), budget.least));
  return plan;
}

void Attention::select() {
  const SelectionView& output = op_->output;
  const int kv_heads = op_->attend.cache.heads;
  const int tokens = padded_pairs_ / heads_;
  pool_.run(static_cast<int>(blocks_.size()) * tokens, [&](int index, int worker) {
    const Block& block = blocks_[index / tokens];
    const AttentionTask& task = block.task;
    const int token = index % tokens;
    if (!block.selects || token >= task.tokens) return;
    const int64_t list = int64_t{block.first_row + token} * kv_heads + task.keys.head;
    KeyList keys = task.keys;
    keys.count = task.last_visible + task.shift(token) + 1;
    output.counts[list] = workers_[worker].selector.select(
        kernels_,
        {plan_for(block.first_row + token, task.keys.head), task.queries + token * task.token_stride, heads_,
         task.scale, normalisers_.data() + list * heads_, keys,
         maxima_.data() + block.maxima_start + token * task.maxima_token_stride, task.tiles,
         op_->budget.leading},
        output.slots + list * output.capacity);
  });
}

// A list's rows and heads may lie in several batches, so each leaves its own sums.
void Attention::score_blocks() {
  static_assert(kPooledBlock == 2 * kMaximaTile);
  const int tokens = padded_pairs_ / heads_;
  pool_.run(static_cast<int>(blocks_.size()) * tokens, [&](int index, int /*worker*/) {
    const Block& block = blocks_[index / tokens];
    const AttentionTask& task = block.task;
    const int token = index % tokens;
    if (!block.selects || token >= task.tokens) return;
    const int64_t unit = int64_t{block.first_row + token} * op_->attend.cache.heads + task.keys.head;
    const int whole = (task.last_visible + task.shift(token) + 1) / kPooledBlock;
    float* scores = block_scores_.data() + unit * row_blocks_;
    std::fill_n(scores, whole, 0.0F);
    const float* maxima = maxima_.data() + block.maxima_start + token * task.maxima_token_stride;
    for (int head = 0; head < heads_; ++head, maxima += task.tiles) {
      const float normaliser = normalisers_.data()[unit * heads_ + head];
      for (int64_t each = 0; each < whole; ++each)
        scores[each] += std::exp(std::max(maxima[2 * each], maxima[2 * each + 1]) - normaliser);
    }
  });
}

void Attention::select_pooled() {
  const Pooling& pooling = op_->pooling;
  const SelectionView& output = op_->output;
  const int kv_heads = op_->attend.cache.heads;
  pool_.run(op_->rows / pooling.rows * kv_heads, [&](int list, int worker) {
    const int row = list / kv_heads * pooling.rows;
    const int kv_head = list % kv_heads;
    const Span& span =
        *std::prev(std::ranges::upper_bound(op_->attend.spans.host, row, {}, &Span::first_row));
    output.counts[list] = workers_[worker].selector.select_pooled(
        {.plan = plan_for(row, kv_head),
         .scores =
             block_scores_.data() + (int64_t{row} * kv_heads + (pooling.heads ? 0 : kv_head)) * row_blocks_,
         .addends = pooling.rows * (pooling.heads ? kv_heads : 1),
         .stride = row_blocks_ * (pooling.heads ? 1 : kv_heads),
         .slots = span.growing_slots,
         .position = position_of(span, row - span.first_row),
         .rows = output.tile},
        output.slots + int64_t{list} * output.capacity);
  });
}

}  // namespace hysparse::cpu
