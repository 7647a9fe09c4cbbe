#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "model/skip_record.h"
#include "plan/policy.h"

namespace hysparse {

// A prompt's attention over blocks of keys. A few rows of each tile attend to everything, and rank the
// blocks. All its rows then read the best ones, with the kernels of dense attention.
class SparsePrefill {
 public:
  // `lists` has room for so many words, and for `least_words` in any case.
  SparsePrefill(Backend& backend, const Plan& plan, const KeyBudget& keys, int chunk_rows, int32_t* lists,
                int64_t list_words);

  static int64_t least_words(const Plan& plan, const KeyBudget& keys);

  // There is a record for each span, or null if it stays dense. So do the rows outside whole tiles.
  void attend(const Attend& op, std::span<const SkipRecord* const> records);

 private:
  // The operation for these consecutive rows of it. Valid until the next call.
  Attend part_of(const Attend& op, std::span<const Span> spans);
  SelectionView select(const Attend& tiles, int32_t context);
  template <typename T>
  const T* upload(const Buffer& target, const std::vector<T>& values);

  Backend& backend_;
  KeyBudget keys_;
  int32_t* lists_;
  int64_t list_words_;
  std::vector<Span> host_spans_;
  Buffer spans_, sampled_span_, samples_, positions_, wanted_;
};

}  // namespace hysparse
