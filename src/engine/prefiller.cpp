#include <algorithm>
#include <numeric>
#include <utility>

#include "base/fail.h"
#include "cache/extents.h"
#include "cache/page_format.h"
#include "engine/loaded_model.h"
#include "engine/memory.h"
#include "engine/validate.h"
#include "hysparse/pages.h"
#include "model/model.h"
#include "plan/cost.h"
#include "plan/entries.h"

namespace hysparse {
namespace {

constexpr int64_t kTravellingBytes = int64_t{24} << 20;  // Ray spends milliseconds on each message

std::vector<int32_t> consecutive_slots(int32_t first, int32_t count) {
  std::vector<int32_t> slots(count);
  std::iota(slots.begin(), slots.end(), first);
  return slots;
}

}  // namespace

// With one prompt at a time, slots need no pool. The windows go round one ring. Entries that no layer here
// reads only stay until their block leaves; others lie at their positions.
class Prefiller::Worker {
 public:
  explicit Worker(const EngineOptions& options)
      : loaded_(options, ModelPart::entries),
        plan_(loaded_.description.plan),
        backend_(*loaded_.backend),
        overlap_(loaded_.info.overlap),
        cache_type_(cache_type_for(options, backend_.traits().cache_type)),
        format_{loaded_.identity, growing_entry_bytes(plan_, cache_type_)},
        chunk_rows_(options.chunk_size > 0 ? options.chunk_size : backend_.traits().chunk_rows),
        ring_slots_(longest_window(plan_) + chunk_rows_),
        model_(backend_, plan_, std::move(loaded_.weights), chunk_rows_, loaded_.options.token_count),
        storage_(backend_, plan_, cache_type_, loaded_.info.max_context, ring_slots_) {
    if (format_.entry_bytes == 0) {
      fail(ErrorKind::invalid_argument, "this model has only window layers, so it has no pages to prefill");
    }
    const int64_t chunks = std::max<int64_t>(1, kTravellingBytes / format_.entry_bytes / chunk_rows_);
    block_rows_ = static_cast<int32_t>(chunks) * chunk_rows_;
    loaded_.info.cache_capacity =
        overlap_ ? loaded_.info.max_context
                 : int64_t{divide_memory(backend_, plan_, options, chunk_rows_).growing_pages} * kPageSlots;
  }

  int64_t weight_bytes() const { return loaded_.info.weight_bytes; }

  void begin(std::vector<Token> tokens, int32_t first) {
    tokens_.clear();
    Request request{.prompt = std::move(tokens)};
    validate(request, loaded_.info, format_.entry_bytes);
    const auto end = static_cast<int32_t>(request.prompt.size());
    if (first < 0 || first >= end)
      fail(ErrorKind::invalid_argument, "position ", first, " is outside a prompt of ", end, " tokens");
    storage_.reserve(overlap_ ? std::min(block_rows_, end) : end, ring_slots_);
    table_ = {};
    if (!overlap_) table_.append(backend_, consecutive_slots(0, end));
    demand_ = entry_demand(plan_, overlap_ ? first : 0, end);
    position_ = demand_.start();
    block_first_ = first;
    tokens_ = std::move(request.prompt);
  }

  std::optional<Pages> next() {
    const int32_t end = std::min(static_cast<int32_t>(tokens_.size()), block_first_ + block_rows_);
    if (block_first_ >= end) return std::nullopt;
    while (position_ < end) run(std::min(chunk_rows_, end - position_));
    const std::vector<int32_t> slots = consecutive_slots(slot_of(block_first_), end - block_first_);
    Pages pages{{block_first_, end}, storage_.read(slots, kCheckedHeaderBytes)};
    format_.seal(tokens_, std::exchange(block_first_, end), pages.bytes);
    return pages;
  }

 private:
  int32_t slot_of(int32_t position) const {
    if (!overlap_) return position;
    return position < block_first_ ? kNoSlot : position - block_first_;
  }

  void run(int32_t rows) {
    Segment segment{.demand = &demand_,
                    .first_position = position_,
                    .tokens = std::span(tokens_).subspan(position_, rows),
                    .sequence = tokens_,
                    .growing_slots = table_.device()};
    for (int32_t position = position_; position < segment.end(); ++position)
      segment.store_slots.push_back(slot_of(position));
    if (const int window = longest_window(plan_); window > 0) {
      segment.window_start = std::max(demand_.start(), position_ - window + 1);
      for (int32_t position = segment.window_start; position < segment.end(); ++position)
        segment.window_slots.push_back(position % ring_slots_);
    }
    model_.run({&segment, 1}, storage_);
    position_ += rows;
  }

  LoadedModel loaded_;
  const Plan& plan_;
  Backend& backend_;
  std::optional<int32_t> overlap_;
  DType cache_type_;
  PageFormat format_;
  int32_t chunk_rows_;
  int32_t ring_slots_;
  int32_t block_rows_ = 0;
  Model model_;
  CacheStorage storage_;

  std::vector<Token> tokens_;
  SlotTable table_;
  Demand demand_;
  int32_t position_ = 0;     // of the next row
  int32_t block_first_ = 0;  // of the next pages
};

Prefiller::Prefiller(const EngineOptions& options) : worker_(std::make_unique<Worker>(options)) {}
Prefiller::~Prefiller() = default;

int64_t Prefiller::weight_bytes() const { return worker_->weight_bytes(); }
void Prefiller::begin(std::vector<Token> tokens, int32_t first) { worker_->begin(std::move(tokens), first); }
std::optional<Pages> Prefiller::next() { return worker_->next(); }

}  // namespace hysparse
