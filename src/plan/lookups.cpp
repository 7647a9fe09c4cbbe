#include "plan/lookups.h"

#include <numeric>

#include "base/integers.h"

namespace hysparse {
namespace {

// The hash is part of a checkpoint's format: its constants decide where each n-gram's rows were trained.
constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
constexpr uint64_t kSeed = 0x6a09e667f3bcc909;
constexpr uint64_t kOrderSalt = 0x243f6a8885a308d3;
constexpr uint64_t kSlotSalt = 0xd6e8feb86659fd93;

uint64_t hash_ngram(const TokenAt& token_at, int32_t last, int order, Token padding) {
  uint64_t hash = kSeed;
  for (int32_t position = last - order + 1; position <= last; ++position) {
    hash = (hash ^ static_cast<uint64_t>(position < 0 ? padding : token_at(position))) * kGolden;
    hash ^= hash >> 29;
  }
  return scramble(hash ^ kOrderSalt * (order + 1));
}

// Steps that visit every row of a page before any repeats.
std::vector<uint64_t> page_strides(int page_rows) {
  std::vector<uint64_t> strides;
  for (int stride = 1; stride < page_rows; ++stride) {
    if (std::gcd(stride, page_rows) == 1) strides.push_back(stride);
  }
  return strides;
}

}  // namespace

int lookups_per_token(const Plan& plan) {
  if (const auto* ngrams = plan.find<NgramPlan>()) return ngrams->lookups();
  return plan.find<LayerInputPlan>() != nullptr ? plan.layer_count() : 0;
}

void add_layer_input_rows(const Plan& plan, std::span<const Token> tokens, std::vector<int32_t>& rows) {
  if (plan.layers.front().find<LayerInputPlan>() == nullptr) return;
  for (int layer = 0; layer < plan.layer_count(); ++layer) {
    for (const Token token : tokens) rows.push_back(token * plan.layer_count() + layer);
  }
}

void add_ngram_rows(const Plan& plan, const TokenAt& token_at, int32_t begin, int32_t end,
                    std::vector<int32_t>& rows) {
  if (plan.find<NgramPlan>() == nullptr) return;
  const NgramPlan& ngrams = *plan.find<NgramPlan>();
  const std::vector<uint64_t> strides = page_strides(ngrams.page_rows);
  for (int32_t position = begin; position < end; ++position) {
    for (size_t index = 0; index < ngrams.orders.size(); ++index) {
      const int order = ngrams.orders[index];
      const uint64_t hash = hash_ngram(token_at, position, order, plan.vocab_size);
      for (int group = 0; group < ngrams.heads / ngrams.page_heads; ++group) {
        const uint64_t page_hash = scramble(hash ^ kGolden * (1 + 64 * order + group));
        const uint64_t slot_hash = scramble(page_hash ^ kSlotSalt);
        const uint64_t page = index * ngrams.pages + (page_hash >> 1) % ngrams.pages;
        const uint64_t stride = strides[(slot_hash >> 40) % strides.size()];
        for (int head = 0; head < ngrams.page_heads; ++head) {
          const uint64_t slot = ((slot_hash >> 1) + head * stride) % ngrams.page_rows;
          rows.push_back(static_cast<int32_t>(page * ngrams.page_rows + slot));
        }
      }
    }
  }
}

}  // namespace hysparse
