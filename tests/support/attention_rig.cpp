#include "support/attention_rig.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace hysparse::test {
namespace {

// Runs of slots, short and long, in a random order and with gaps between them.
std::vector<int32_t> scattered_slots(std::mt19937& random, int length, int& next_slot) {
  std::vector<std::vector<int32_t>> runs;
  for (int left = length; left > 0;) {
    const int size = std::min(left, 1 + static_cast<int>(random() % (random() % 2 == 0 ? 9 : 400)));
    next_slot += static_cast<int>(random() % 3);
    runs.emplace_back();
    for (int i = 0; i < size; ++i) runs.back().push_back(next_slot++);
    left -= size;
  }
  std::shuffle(runs.begin(), runs.end(), random);
  std::vector<int32_t> slots;
  for (const auto& run : runs) slots.insert(slots.end(), run.begin(), run.end());
  return slots;
}

Rows fill_cache(Rig& rig, const AttentionRig& made, int slot_count, int64_t width, DType type, int window,
                int period) {
  Floats entries(slot_count * width, std::nanf(""));
  for (size_t s = 0; s < made.slots.size(); ++s) {
    const auto& slots = made.slots[s];
    const Floats values = rig.normal(std::ssize(slots) * width);
    const int first = window > 0 ? std::max(0, made.spans[s].first_position - window + 1) : 0;
    for (int p = first; p < std::ssize(slots); ++p) {
      std::copy_n(values.begin() + (period > 0 ? p % period : p) * width, width,
                  entries.begin() + slots[p] * width);
    }
  }
  return rig.rows(entries, static_cast<int>(width), type);
}

}  // namespace

AttentionRig::AttentionRig(Rig& rig, HeadShape shape, const std::vector<Tail>& tails, bool fp8, int window,
                           int period) {
  int slot_count = 1;
  int rows = 0;
  unsigned longest = 0;
  for (const Tail& tail : tails) {
    const auto& table = slots.emplace_back(scattered_slots(rig.random(), tail.length, slot_count));
    Span span{rows, tail.rows, tail.length - tail.rows};
    if (window > 0) {
      span.window_start = std::max(0, span.first_position - window + 1);
      span.window_slots = rig.put(std::vector(table.begin() + span.window_start, table.end()));
    } else {
      span.growing_slots = rig.put(table);
    }
    spans.push_back(span);
    rows += tail.rows;
    longest = std::max<unsigned>(longest, tail.length);
  }
  const DType type = fp8 ? DType::fp8 : rig.cache_type();
  const Rows key_rows =
      fill_cache(rig, *this, slot_count, int64_t{shape.kv_heads} * shape.key_dim, type, window, period);
  const Rows value_rows =
      fill_cache(rig, *this, slot_count, int64_t{shape.kv_heads} * shape.value_dim, type, window, 0);
  op.queries = rig.input(rows, shape.heads * shape.key_dim, 1.5F);
  op.spans = {rig.put(spans), spans, static_cast<int32_t>(std::bit_ceil(longest))};
  op.cache = {key_rows.data, value_rows.data, type,      shape.kv_heads,
              shape.key_dim, shape.value_dim, slot_count};
  op.window = window;
  op.scale = 1 / std::sqrt(static_cast<float>(shape.key_dim));
  op.output = rig.output(rows, shape.heads * shape.value_dim);
  queries = rig.get(op.queries);
  keys = rig.get(key_rows);
}

void AttentionRig::move_into_head_pages(Rig& rig) {
  CacheView& cache = op.cache;
  const auto entries = static_cast<int>(cache.slots * cache.heads);
  const auto count = static_cast<int>(ceil_div(cache.slots, kPageSlots) * cache.heads);
  std::vector<int32_t> head_pages(int64_t{2} * count);
  std::iota(head_pages.begin(), head_pages.end(), 0);
  std::shuffle(head_pages.begin(), head_pages.end(), rig.random());
  cache.head_page_stride = cache.heads;
  const auto moved = [&](void* data, int64_t dim) {
    const Floats old = rig.get(Rows{data, cache.type, entries, static_cast<int>(dim)});
    Floats fresh(head_pages.size() * kPageSlots * dim, std::nanf(""));
    for (int entry = 0; entry < entries; ++entry) {
      const auto place = [&](const int32_t* table) {
        return fresh.begin() + cache.entry_in(table, entry / cache.heads, entry % cache.heads) * dim;
      };
      std::copy_n(old.begin() + entry * dim, dim, place(head_pages.data()));
      std::reverse_copy(old.begin() + entry * dim, old.begin() + (entry + 1) * dim,
                        place(&head_pages[count]));
    }
    return rig.rows(fresh, static_cast<int>(dim), cache.type).data;
  };
  cache.keys = moved(cache.keys, cache.key_dim);
  cache.values = moved(cache.values, cache.value_dim);
  cache.slots = std::ssize(head_pages) * kPageSlots;
  cache.head_pages = rig.put(head_pages);
  cache.recent_head_pages = cache.head_pages + count;
  for (Span& span : spans) span.window_slots = span.growing_slots;
  op.spans.data = rig.put(spans);
}

}  // namespace hysparse::test
