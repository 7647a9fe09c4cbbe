#include <limits>

#include "backend/reference/reference.h"
#include "backend/reference/vectors.h"

namespace hysparse {

using namespace reference;

namespace {

Vector edited(Vector logits, const Draw& draw) {
  for (const LogitEdit& edit : std::span(draw.edits, draw.edit_count)) {
    if (edit.token >= std::ssize(logits)) continue;
    double& logit = logits[edit.token];
    logit = (logit > 0 ? logit / edit.divisor : logit * edit.divisor) + edit.offset;
  }
  for (size_t id = 0; draw.mask != nullptr && id < logits.size(); ++id) {
    if ((draw.mask[id / 32] >> (id % 32) & 1) == 0) logits[id] = -std::numeric_limits<double>::infinity();
  }
  return logits;
}

Token choose(const Vector& logits, const Draw& draw) {
  std::vector<int> ranks = ranking(logits);
  const int best = ranks.front();
  if (draw.temperature == 0) return best;
  const auto weight = [&](int id) { return std::exp((logits[id] - logits[best]) / draw.temperature); };
  if (draw.top_k > 0 && draw.top_k < std::ssize(ranks)) ranks.resize(draw.top_k);
  double total = 0;
  for (const int id : ranks) total += weight(id);

  Vector kept(logits.size());
  double mass = 0;
  for (const int id : ranks) {
    if (id != best && (mass >= draw.top_p * total || weight(id) < draw.min_p)) break;
    kept[id] = weight(id);
    mass += kept[id];
  }
  double below = 0;
  for (int id = 0; id < std::ssize(kept); ++id) {
    below += kept[id];
    if (below > draw.uniform * mass) return id;
  }
  return best;
}

}  // namespace

void ReferenceBackend::sample(const Sample& op) {
  for (int64_t row = 0; row < op.logits.rows; ++row) {
    const Draw& draw = op.draws[row];
    Vector logits = load(op.logits, row);
    if (op.logit_cap != 0) {
      for (double& logit : logits) logit = op.logit_cap * std::tanh(logit / op.logit_cap);
    }
    const double normalizer = log_sum_exp(logits);
    const auto scored = [&](Token id) {
      return Alternative{id, static_cast<float>(logits[id] - normalizer)};
    };
    const Vector real(logits.begin(), logits.begin() + op.token_count);
    Alternative* results = op.results + row * op.stride;
    results[0] = scored(draw.forced != kSampled ? draw.forced : choose(edited(real, draw), draw));
    const std::vector<int> ranks = ranking(real);
    for (int i = 0; i < draw.top_count; ++i) results[1 + i] = scored(ranks[i]);
  }
}

}  // namespace hysparse
