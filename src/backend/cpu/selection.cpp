#include "backend/cpu/selection.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/cpu/ranking.h"

namespace hysparse::cpu {
namespace {

constexpr float kAlways = std::numeric_limits<float>::max();

int most_tiles_in_block(int block) {
  return ceil_div(block + kMaximaTile - std::gcd(block, kMaximaTile), kMaximaTile);
}

}  // namespace

int Selector::select_pooled(const PooledTask& task, int32_t* slots) {
  const int blocks = std::max(0, task.position + 1 - task.plan.recent) / kPooledBlock;
  scores_.assign(blocks, 0);
  for (int addend = 0; addend < task.addends; ++addend)
    std::transform(scores_.begin(), scores_.end(), task.scores + addend * task.stride, scores_.begin(),
                   std::plus());
  if (blocks > 0) scores_.front() = kAlways;
  find_best(scores_.data(), blocks, std::max(1, task.plan.tokens / kPooledBlock), best_);
  std::ranges::sort(best_);
  const auto slot_at = [&](int position) { return task.slots + position; };
  int32_t* next = slots;
  for (const int block : best_) next = std::copy_n(slot_at(block * kPooledBlock), kPooledBlock, next);
  return static_cast<int>(
      std::copy(slot_at(blocks * kPooledBlock), slot_at(task.position + task.rows), next) - slots);
}

int Selector::select(const Kernels& kernels, const SelectionTask& task, int32_t* slots) {
  const int block = task.plan.block;
  const int candidates = std::max(0, task.keys.count - task.plan.recent);
  const int32_t* all = task.keys.slots;
  if (candidates <= task.plan.tokens) {
    std::copy_n(all, task.keys.count, slots);
    return task.keys.count;
  }
  list_promising(task, candidates);
  score_blocks(kernels, task);
  const auto scored = static_cast<int>(scores_.size());
  std::fill_n(scores_.begin(), std::min(task.leading, scored), kAlways);
  if (block > 1 && task.plan.tokens > 0) {
    find_best(scores_.data(), scored, task.plan.tokens / block, best_);
    const float last = scores_[*std::ranges::max_element(best_, RanksBefore{scores_.data()})];
    std::ranges::replace_if(
        scores_, [&](float score) { return std::fabs(score - last) <= kBlockTie; }, last);
  }
  ranks_.resize(scored);
  std::transform(scores_.begin(), scores_.end(), ranks_.begin(), [](float score) { return rank_of(score); });
  const int32_t bar = drop_lowest(kernels, ranks_, std::max(0, scored - task.plan.tokens / block));
  int32_t* next = slots;
  for (int index = 0; index < scored; ++index) {
    if (ranks_[index] < bar) continue;
    const int first = positions_[index] * block;
    next = std::copy(all + first, all + std::min(candidates, first + block), next);
  }
  return static_cast<int>(std::copy(all + candidates, all + task.keys.count, next) - slots);
}

// The best `enough` whole tiles reach into as many blocks as are wanted, so every wanted block has its best
// token in a tile that is at least as good as the last of them, or in the partial tile at the end.
void Selector::list_promising(const SelectionTask& task, int candidates) {
  const int whole = candidates / kMaximaTile;
  const int enough = task.plan.tokens / task.plan.block * most_tiles_in_block(task.plan.block);
  float floor = kNever;
  scores_.assign(whole, kNever);
  if (enough > 0 && whole > enough) {
    float size = 1;
    for (int head = 0; head < task.heads; ++head) {
      const float* maxima = task.maxima + int64_t{head} * task.tiles;
      const float normaliser = task.normalisers[head];
      for (int tile = 0; tile < whole; ++tile)
        scores_[tile] = std::max(scores_[tile], maxima[tile] - normaliser);
      size = std::max(size, std::fabs(normaliser));
    }
    if (task.leading > 0) scores_[0] = kAlways;
    find_best(scores_.data(), whole, enough, best_);
    floor = scores_[best_.back()];
    // Attention may have summed its scores in another order.
    constexpr float kRoundingMargin = 1e-4F;
    floor -= kBlockTie + kRoundingMargin * (size + std::fabs(floor));
  }
  positions_.clear();
  for (int tile = 0; tile <= whole; ++tile) {
    if (tile < whole && scores_[tile] < floor) continue;
    const int end = std::min(candidates, (tile + 1) * kMaximaTile);
    for (int position = tile * kMaximaTile; position < end; ++position) positions_.push_back(position);
  }
}

void Selector::score_blocks(const Kernels& kernels, const SelectionTask& task) {
  const auto count = static_cast<int>(positions_.size());
  slots_.resize(count);
  scores_.resize(count);
  for (int index = 0; index < count; ++index) slots_[index] = task.keys.slots[positions_[index]];
  kernels.score_keys(task.queries, task.heads, task.scale, task.normalisers,
                     {task.keys.cache, task.keys.head, slots_.data(), count}, scores_.data(), scratch_);
  if (task.plan.block == 1) return;
  int blocks = 0;
  for (int index = 0; index < count; ++index) {
    const int block = positions_[index] / task.plan.block;
    if (blocks > 0 && positions_[blocks - 1] == block) {
      scores_[blocks - 1] = std::max(scores_[blocks - 1], scores_[index]);
    } else {
      positions_[blocks] = block;
      scores_[blocks++] = scores_[index];
    }
  }
  scores_.resize(blocks);
}

}  // namespace hysparse::cpu
