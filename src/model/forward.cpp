#include "model/forward.h"

#include <algorithm>
#include <array>
#include <utility>

namespace hysparse {

void Forward::run(int token_count) {
  const int rows = step_.total_rows();
  backend_.embed({weights_.embedding, step_.tokens, plan_.embedding_scale,
                  work_.streams(rows, plan_.streams * plan_.hidden)});
  finish_embedding();
  if (weights_.boundary != nullptr) add_boundary();
  find_angles();
  for (int layer = 0; layer < plan_.layer_count() && step_.rows[layer].input > 0; ++layer) {
    const int inputs = step_.rows[layer].input;
    begin_sublayer(weights_.layers[layer].attention, inputs, unit_of(layer, inputs));
    store_bridged(layer);
    update_block_ = plan_.layers[layer].block;
    if (plan_.layers[layer].recalls_ngrams) {
      recall_ngrams(layer);
      continue;
    }
    project(layer);
    if (step_.rows[layer].query == 0) continue;
    attend(layer);
    feed_forward(layer);
    if (plan_.layer_inputs.width > 0) add_layer_input(layer);
    if (skipping_ != nullptr) let_policy_finish(layer);
  }
  if (skipping_ != nullptr) skipping_->restore_outputs();
  if (step_.output_rows > 0) draw_tokens(token_count);
}

// A drafter finds the model's state in `normed`, and treats its projection as an update.
void Forward::add_boundary() {
  const int rows = step_.total_rows();
  backend_.linear({work_.normed(rows, plan_.hidden),
                   std::array{Product{weights_.boundary, nullptr, work_.update(rows, plan_.hidden)}}});
  static constexpr SublayerWeights kPlain;
  unfinished_ = &kPlain;
  unfinished_rows_ = rows;
}

void Forward::find_angles() {
  for (int rotation = 0; rotation < std::ssize(plan_.rotations); ++rotation) {
    backend_.angles({step_.positions, weights_.frequencies[rotation], plan_.rotations[rotation].amplitude,
                     angles(rotation, step_.total_rows())});
  }
}

void Forward::let_policy_finish(int layer) {
  const SkippingStep::Outcome outcome = skipping_->finish_layer(layer, selection_);
  if (outcome.added_update) unfinished_rows_ = 0;
  if (outcome.moved_rows) find_angles();
}

void Forward::begin_sublayer(const SublayerWeights& weights, int rows, const Rows& unit) {
  if (plan_.residual_blocks) return mix_blocks(weights.block_query, work_.normed(rows, plan_.hidden), true);
  const MixNorm whole{.streams = work_.streams(rows, plan_.streams * plan_.hidden),
                      .stream_count = plan_.streams,
                      .shares = plan_.streams > 1 ? static_cast<float*>(work_.shares.data) : nullptr,
                      .mix_weight = weights.mix,
                      .mix_bias = weights.mix_bias,
                      .norm_weight = weights.input_norm,
                      .epsilon = plan_.norm_epsilon,
                      .output = work_.normed(rows, plan_.hidden),
                      .unit = unit};
  // Either all rows have an update or none has, unless some have left.
  const int updated = std::min(rows, std::exchange(unfinished_rows_, 0));
  if (updated > 0) {
    MixNorm op = whole;
    op.streams.rows = op.output.rows = updated;
    op.update = work_.update(updated, plan_.hidden);
    op.update_norm = unfinished_->output_norm;
    backend_.mix_norm(op);
  }
  if (updated < rows) {
    MixNorm op = whole;
    op.streams = whole.streams.slice(updated, rows - updated);
    op.output = whole.output.slice(updated, rows - updated);
    backend_.mix_norm(op);
  }
  unfinished_ = &weights;
}

RotateStore Forward::prepare_store(int cache, std::vector<Product>& products) const {
  const CachePlan& plan = plan_.caches[cache];
  const CacheWeights& weights = weights_.caches[cache];
  const int rows = plan.grows() ? step_.rows[plan.source].input : step_.rows[plan.source].window;
  if (rows == 0) return {};
  const auto heads = [&](const HeadPlan& head, const Projection& projection, const Activations& memory) {
    products.push_back(projection.into(memory(rows, plan.heads * head.dim)));
    return Heads{products.back().output, head.dim, projection.head_norm, angles(head.rotation, rows)};
  };
  return {.keys = heads(plan.key, weights.key, work_.keys),
          .values = heads(plan.value, weights.value, work_.values),
          .slots = plan.grows() ? step_.growing_slots : step_.window_slots,
          .cache = storage_.view(cache),
          .epsilon = plan_.head_norm_epsilon(),
          .recent_slots = storage_.view(cache).recent_cells != nullptr ? step_.window_slots : nullptr};
}

void Forward::store_bridged(int layer) {
  for (int cache = 0; cache < std::ssize(plan_.caches); ++cache) {
    if (!plan_.caches[cache].bridged() || plan_.caches[cache].source != layer) continue;
    std::vector<Product> products;
    const RotateStore store = prepare_store(cache, products);
    if (products.empty()) continue;
    const Rows input = work_.bridged(store.keys.input.rows, plan_.hidden);
    if (plan_.residual_blocks) {
      mix_blocks(weights_.caches[cache].bridge_query, input, false);
    } else {
      backend_.scale_columns({unit_of(layer, input.rows), weights_.caches[cache].bridge_norm, input});
    }
    backend_.linear({input, products});
    backend_.rotate_store(store);
  }
}

// Queries, gates, and the keys and values of the layer's own cache, from one pass over the input.
void Forward::project(int layer) {
  const LayerPlan& plan = plan_.layers[layer];
  const LayerWeights& weights = weights_.layers[layer];
  const int rows = step_.rows[layer].query;
  std::vector<Product> products;
  RotateStore op;
  for (const ReadPlan& read : plan.reads) {
    const CachePlan& cache = plan_.caches[read.cache];
    if (cache.layer == layer && !cache.bridged()) op = prepare_store(read.cache, products);
  }
  if (rows > 0) products.push_back(weights.query.into(queries(layer, 0)));
  for (size_t read = 0; rows > 0 && read < plan.reads.size(); ++read) {
    if (gates(layer, read)) products.push_back(weights.reads[read].gate.into(gates(layer, read)));
  }
  if (products.empty()) return;
  backend_.linear({work_.normed(products.front().output.rows, plan_.hidden), products});

  // The first read's queries are finished in place, so they go last.
  for (size_t read = plan.reads.size(); read-- > 0; op = {}) {
    const int rotation = plan.reads[read].rotation;
    if (rows > 0 && (read > 0 || rotation != kNoRotation || plan.query_norm)) {
      op.queries = {queries(layer, 0), plan_.cache_of(plan).key.dim, weights.query.head_norm,
                    angles(rotation, rows)};
      op.query_output = queries(layer, read);
      op.epsilon = plan_.head_norm_epsilon();
    }
    if (op.queries.input || op.keys.input) backend_.rotate_store(op);
  }
}

void Forward::attend(int layer) {
  const LayerPlan& plan = plan_.layers[layer];
  const LayerWeights& weights = weights_.layers[layer];
  const int rows = step_.rows[layer].query;
  const Rows attended = work_.attended(rows, plan.heads * plan_.cache_of(plan).value.dim);
  for (size_t index = 0; index < plan.reads.size(); ++index) {
    const ReadPlan& read = plan.reads[index];
    Attend op{.queries = queries(layer, index),
              .spans = step_.spans_of(rows),
              .cache = storage_.view(read.cache),
              .window = plan_.caches[read.cache].window,
              .selection = read.sparse ? selection_ : SelectionView(),
              .scale = plan.score_scale,
              .sinks = weights.reads[index].sinks,
              .gates = gates(layer, index),
              .accumulate = index > 0,
              .output = attended,
              .squared = read.squared};
    if (skipping_ != nullptr) skipping_->adjust(layer, op);
    if (index == 0 && plan.selection && rows_that_read_selection(layer) > 0) {
      AttendSelect selecting{op, *plan.selection, rows_that_read_selection(layer), work_.selection};
      selecting.output.capacity = plan.selection->capacity();
      if (skipping_ != nullptr) skipping_->adjust(selecting);
      backend_.attend_select(selecting);
      selection_ = selecting.output;
    } else {
      backend_.attend(op);
    }
  }
  backend_.linear({attended, std::array{weights.output.into(work_.update(rows, plan_.hidden))}});
  unfinished_rows_ = rows;
}

int Forward::rows_that_read_selection(int layer) const {
  for (int later = layer + 1; later < plan_.layer_count(); ++later) {
    if (plan_.layers[later].reads.front().sparse) return step_.rows[later].query;
    if (plan_.layers[later].selection) break;
  }
  return 0;
}

void Forward::feed_forward(int layer) {
  const FfnPlan& plan = plan_.layers[layer].ffn;
  const LayerWeights& weights = weights_.layers[layer];
  const int rows = step_.rows[layer].query;
  begin_sublayer(weights.ffn, rows);
  const int group = skipping_ != nullptr ? skipping_->group_rows() : rows;
  for (int first = 0; first < rows; first += group) {
    const int count = std::min(group, rows - first);
    FeedForward op{.input = work_.normed(rows, plan_.hidden).slice(first, count),
                   .activation = plan.activation,
                   .dense = weights.dense,
                   .output = work_.update(rows, plan_.hidden).slice(first, count)};
    if (plan.routed()) {
      const int64_t choice = int64_t{first} * plan.routing.chosen;
      Route route{op.input,
                  weights.router,
                  weights.router_bias,
                  plan.routing,
                  work_.chosen_experts + choice,
                  work_.chosen_weights + choice};
      if (skipping_ != nullptr) skipping_->adjust(route);
      backend_.route(route);
      op.experts = weights.experts;
      op.chosen = plan.routing.chosen;
      op.chosen_experts = route.experts;
      op.chosen_weights = route.weights;
    }
    if (skipping_ != nullptr) skipping_->adjust(layer, first, op);
    backend_.feed_forward(op);
  }
  unfinished_rows_ = rows;
}

void Forward::draw_tokens(int token_count) {
  begin_sublayer(weights_.head_input, step_.output_rows);
  for (int first = 0; first < step_.output_rows; first += work_.logit_rows) {
    const int rows = std::min(work_.logit_rows, step_.output_rows - first);
    const Rows logits = work_.logits(rows, plan_.vocab_size);
    backend_.linear({work_.normed(step_.output_rows, plan_.hidden).slice(first, rows),
                     std::array{Product{weights_.head, nullptr, logits}}});
    backend_.sample({logits, plan_.logit_cap, token_count, step_.draws + first,
                     work_.results + int64_t{first} * step_.result_stride, step_.result_stride});
  }
}

// Where a layer's input goes before its norm's weight, if a bridge or a drafter reads it.
Rows Forward::unit_of(int layer, int rows) const {
  if (plan_.drafter && layer == plan_.drafter_source) return work_.boundary(rows, plan_.hidden);
  const bool feeds_bridge = std::ranges::any_of(
      plan_.caches, [&](const CachePlan& cache) { return cache.bridged() && cache.source == layer; });
  return feeds_bridge ? work_.unit(rows, plan_.hidden) : Rows();
}

Rows Forward::queries(int layer, size_t read) const {
  const LayerPlan& plan = plan_.layers[layer];
  return work_.queries[read](step_.rows[layer].query, plan.heads * plan_.cache_of(plan).key.dim);
}

Rows Forward::gates(int layer, size_t read) const {
  const int width = gate_width(plan_, plan_.layers[layer], plan_.layers[layer].reads[read]);
  return width > 0 ? work_.gates[read](step_.rows[layer].query, width) : Rows();
}

Rows Forward::angles(int rotation, int rows) const {
  if (rotation == kNoRotation) return {};
  return work_.angles[rotation](rows, 2 * static_cast<int>(plan_.rotations[rotation].frequencies.size()));
}

}  // namespace hysparse
