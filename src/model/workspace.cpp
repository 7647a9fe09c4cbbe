#include "model/workspace.h"

#include <algorithm>

namespace hysparse {
namespace {

// The most columns that any layer needs of each activation.
struct Widths {
  std::array<int, Workspace::kMaxReads> queries{}, gates{};
  int keys = 0, values = 0, attended = 0, bridged = 0, kv_heads = 0, selected = 0, chosen = 0;
};

void widen(int& width, int needed) { width = std::max(width, needed); }

Widths widths_of(const Plan& plan) {
  Widths widths;
  for (const CachePlan& cache : plan.caches) {
    widen(widths.keys, cache.heads * cache.key.dim);
    widen(widths.values, cache.heads * cache.value.dim);
    widen(widths.kv_heads, cache.heads);
    if (cache.bridged()) widths.bridged = plan.hidden;
  }
  for (const LayerPlan& layer : plan.layers) {
    const CachePlan& cache = plan.cache_of(layer);
    widen(widths.attended, layer.heads * cache.value.dim);
    widen(widths.chosen, layer.ffn.routing.chosen);
    if (layer.selection) widen(widths.selected, layer.selection->capacity());
    for (size_t read = 0; read < layer.reads.size(); ++read) {
      widen(widths.queries.at(read), layer.heads * cache.key.dim);
      widen(widths.gates.at(read), gate_width(plan, layer, layer.reads[read]));
    }
  }
  return widths;
}

}  // namespace

Workspace::Workspace(Backend& backend, const Plan& plan, int chunk_rows) {
  const auto bytes = [&](int64_t count) -> void* {
    return buffers_.emplace_back(backend.allocate(count)).get();
  };
  const auto rows_of = [&](int64_t cols, DType type) {
    return Activations{bytes(bytes_of(type, chunk_rows * cols)), type};
  };
  const auto words = [&](int64_t cols) { return rows_of(cols, DType::f32).data; };
  const DType type = backend.traits().activation_type;
  const Widths widths = widths_of(plan);

  streams = rows_of(int64_t{plan.streams} * plan.hidden, DType::f32);
  shares = rows_of(plan.streams, DType::f32);
  normed = rows_of(plan.hidden, type);
  unit = rows_of(widths.bridged, type);
  bridged = rows_of(widths.bridged, type);
  boundary = rows_of(plan.drafter ? plan.hidden : 0, type);
  update = rows_of(plan.hidden, type);
  for (int read = 0; read < kMaxReads; ++read) {
    queries[read] = rows_of(widths.queries[read], type);
    gates[read] = rows_of(widths.gates[read], type);
  }
  keys = rows_of(widths.keys, type);
  values = rows_of(widths.values, type);
  attended = rows_of(widths.attended, type);
  const int ngram_width = plan.ngrams.lookups() * plan.ngrams.dim;
  const int input_width = plan.layer_inputs.width;
  embedded = rows_of(input_width > 0 ? plan.hidden : ngram_width, type);
  looked_up = rows_of(std::max(input_width, ngram_width), DType::f32);
  input_gates = rows_of(input_width, type);
  input_parts = rows_of(input_width, type);
  for (const Rotation& rotation : plan.rotations)
    angles.push_back(rows_of(2 * std::ssize(rotation.frequencies), DType::f32));
  selection.slots = static_cast<int32_t*>(words(int64_t{widths.kv_heads} * widths.selected));
  selection.counts = static_cast<int32_t*>(words(widths.kv_heads));
  chosen_experts = static_cast<int32_t*>(words(widths.chosen));
  chosen_weights = static_cast<float*>(words(widths.chosen));
  logit_rows = std::min(chunk_rows, std::max(64, chunk_rows / 64));
  logits = {bytes(bytes_of(DType::f32, int64_t{logit_rows} * plan.vocab_size)), DType::f32};
  results = static_cast<Alternative*>(
      bytes(int64_t{chunk_rows} * (1 + kMaxTopLogprobs) * int64_t{sizeof(Alternative)}));
}

}  // namespace hysparse
