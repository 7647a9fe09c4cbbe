#include "model/drafter.h"

#include <algorithm>

#include "base/integers.h"

namespace hysparse {

Drafter::Drafter(Backend& backend, const DrafterPlan& plan, Model& model, int chunk_rows, int windows,
                 int token_count)
    : backend_(backend),
      plan_(*plan.plan),
      source_(plan.source),
      memory_(
          backend.allocate(bytes_of(backend.traits().activation_type, int64_t{chunk_rows} * plan_.hidden))),
      states_{memory_.get(), backend.traits().activation_type},
      window_(longest_window(plan_)),
      ring_pages_(ceil_div(window_ + kMostDecodeRows - 1, kPageSlots)),
      model_(backend, plan_, *model.weights().drafter, std::min(chunk_rows, kMostDecodeRows * windows),
             token_count),
      pages_(windows * ring_pages_),
      storage_(backend, plan_, backend.traits().cache_type, 0, int64_t{windows} * ring_pages_ * kPageSlots) {
  model.attach(*this);
}

Rows Drafter::keep_input(const Pass& pass, int rows) {
  return pass.layer == source_ ? states_(rows, plan_.hidden) : Rows();
}

std::vector<Token> Drafter::guess(std::span<const DraftInput> inputs) {
  std::vector<Demand> demands;
  demands.reserve(inputs.size());
  std::vector<Segment> segments;
  for (const DraftInput& input : inputs) {
    const int32_t first = input.window->position;
    const Goal goal{first, first, first, first + static_cast<int32_t>(input.drawn.size())};
    segments.push_back(segment_of(input, demands.emplace_back(demand_of(plan_, Prefill::all, goal))));
  }
  storage_.reserve(0, pages_.touched_slots());
  gather_states(inputs);
  const auto results = model_.run(segments, storage_);

  std::vector<Token> guesses;
  for (size_t i = 0; i < inputs.size(); ++i) {
    guesses.push_back(results[i].back().id);
    inputs[i].window->position += static_cast<int32_t>(inputs[i].drawn.size());
  }
  return guesses;
}

// Neighbours take one copy.
void Drafter::gather_states(std::span<const DraftInput> inputs) {
  const auto row = [&](const Activations& memory, int index) { return memory(0, plan_.hidden).row(index); };
  int gathered = 0;
  for (auto input = inputs.begin(); input != inputs.end();) {
    const int first = input->first_row;
    int rows = 0;
    for (; input != inputs.end() && input->first_row == first + rows; ++input)
      rows += static_cast<int>(input->drawn.size());
    backend_.copy(row(model_.workspace().normed, gathered), row(states_, first),
                  bytes_of(states_.type, int64_t{rows} * plan_.hidden));
    gathered += rows;
  }
}

Segment Drafter::segment_of(const DraftInput& input, const Demand& demand) {
  DraftWindow& window = *input.window;
  if (window.ring.empty()) {
    window.pages = pages_.take(ring_pages_);
    window.ring = window.pages.slots();
  }
  Segment segment{.demand = &demand,
                  .first_position = window.position,
                  .tokens = input.drawn,
                  .store_slots = std::vector(input.drawn.size(), kNoSlot),
                  .window_start = std::max(0, window.position - window_ + 1),
                  .draws = std::vector(input.drawn.size(), input.draw),
                  .steerings = {{input.edits}}};
  for (int32_t position = segment.window_start; position < segment.end(); ++position)
    segment.window_slots.push_back(window.ring[position % window.ring.size()]);
  return segment;
}

}  // namespace hysparse
