#include <algorithm>
#include <cmath>
#include <span>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/ranking.h"

namespace hysparse::cpu {
namespace {

// Chooses one row's token. `logits` is the caller's copy, and gets the edits.
class Chooser {
 public:
  Chooser(const Kernels& kernels, const Draw& draw, std::span<float> logits, float* weights,
          std::vector<int32_t>& kept)
      : kernels_(kernels),
        draw_(draw),
        logits_(logits.data()),
        count_(static_cast<int>(logits.size())),
        weights_(weights),
        kept_(kept) {}

  Token choose() {
    edit();
    find_best(logits_, count_, 1, kept_);
    const Token best = kept_[0];
    if (!std::isfinite(logits_[best])) return first_allowed(best);
    if (draw_.temperature == 0) return best;
    const float sharpness = std::min(1 / draw_.temperature, std::numeric_limits<float>::max());
    kernels_.exponentials(logits_, logits_[best], sharpness, count_, weights_);
    keep_likeliest();
    double mass = 0;
    for (const Token id : kept_) mass += weights_[id];
    double below = 0;
    for (const Token id : kept_) {
      below += weights_[id];
      if (below > draw_.uniform * mass) return id;
    }
    return best;
  }

 private:
  bool allowed(Token id) const {
    return draw_.mask == nullptr || (draw_.mask[id / 32] >> (id % 32) & 1) != 0;
  }

  Token first_allowed(Token id) const {
    while (!allowed(id)) id = (id + 1) % count_;
    return id;
  }

  void edit() {
    for (const LogitEdit& edit : std::span(draw_.edits, draw_.edit_count)) {
      if (edit.token >= count_) continue;
      float& logit = logits_[edit.token];
      logit = (logit > 0 ? logit / edit.divisor : logit * edit.divisor) + edit.offset;
    }
    for (Token id = 0; draw_.mask != nullptr && id < count_; ++id) {
      if (!allowed(id)) logits_[id] = kNever;
    }
  }

  // Leaves what top-k, top-p and min-p keep, in the order of ids.
  void keep_likeliest() {
    const bool limited = draw_.top_k > 0 && draw_.top_k < count_;
    find_best(logits_, count_, limited ? draw_.top_k : count_, kept_);
    double total = 0;
    for (const Token id : kept_) total += weights_[id];
    // All that lies below this weight together cannot reach into the nucleus, so it need not be sorted.
    const double negligible = (1 - draw_.top_p) * total / static_cast<double>(kept_.size());
    const double floor = std::min(1.0, std::max<double>(negligible, draw_.min_p));
    std::erase_if(kept_, [&](Token id) { return weights_[id] < floor; });
    if (draw_.top_p < 1 && !kept_.empty()) {
      std::sort(kept_.begin(), kept_.end(), RanksBefore{logits_});
      size_t size = 1;
      for (double mass = weights_[kept_[0]]; size < kept_.size() && mass < draw_.top_p * total; ++size) {
        mass += weights_[kept_[size]];
      }
      kept_.resize(size);
    }
    if (limited || draw_.top_p < 1) std::sort(kept_.begin(), kept_.end());
  }

  const Kernels& kernels_;
  const Draw& draw_;
  float* logits_;
  int count_;
  float* weights_;
  std::vector<int32_t>& kept_;
};

}  // namespace

void CpuBackend::sample(const Sample& op) {
  const int size = op.logits.cols;
  pool_.for_rows(op.logits.rows, size, [&](int64_t row, int index) {
    Worker& worker = workers_[index];
    const Draw& draw = op.draws[row];
    float* logits = op.logits.as<float>() + row * size;
    for (int id = 0; op.logit_cap != 0 && id < size; ++id) {
      logits[id] = op.logit_cap * std::tanh(logits[id] / op.logit_cap);
    }
    float* weights = worker.floats.reserve(int64_t{2} * size);
    const float peak = kernels_.maximum(logits, size);
    const float log_mass = std::log(kernels_.exponentials(logits, peak, 1, size, weights));
    const auto scored = [&](Token id) { return Alternative{id, logits[id] - peak - log_mass}; };

    Token token = draw.forced;
    if (token == kSampled) {
      const std::span edited(weights + size, op.token_count);
      std::copy_n(logits, op.token_count, edited.begin());
      token = Chooser(kernels_, draw, edited, weights, worker.order).choose();
    }
    Alternative* results = op.results + row * op.stride;
    results[0] = scored(token);
    rank_best(logits, op.token_count, draw.top_count, worker.order);
    std::transform(worker.order.begin(), worker.order.end(), results + 1, scored);
  });
}

}  // namespace hysparse::cpu
