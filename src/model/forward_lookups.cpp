// The parts of the forward pass for residual blocks, layer inputs and n-gram memories.
#include <array>

#include "model/forward.h"

namespace hysparse {

void Forward::finish_embedding() {
  const int rows = step_.total_rows();
  const Rows streams = work_.streams(rows, plan_.streams * plan_.hidden);
  if (plan_.layer_inputs.width > 0)
    backend_.add_update({.sums = streams, .copy = work_.embedded(rows, plan_.hidden)});
  if (!plan_.residual_blocks) return;
  // A mix of one block only normalises it. The result then opens block 0.
  backend_.mix_blocks({.blocks = streams,
                       .count = 1,
                       .query = weights_.head_input.block_query,
                       .epsilon = plan_.norm_epsilon,
                       .output = work_.update(rows, plan_.hidden)});
}

void Forward::mix_blocks(const float* query, const Rows& output, bool add_update) {
  const bool opens = add_update && update_block_ == open_blocks_;
  if (opens) ++open_blocks_;
  backend_.mix_blocks({.blocks = work_.streams(output.rows, plan_.streams * plan_.hidden),
                       .count = open_blocks_,
                       .update = add_update ? work_.update(output.rows, plan_.hidden) : Rows(),
                       .target = update_block_,
                       .opens = opens,
                       .query = query,
                       .epsilon = plan_.norm_epsilon,
                       .output = output});
}

void Forward::add_layer_input(int layer) {
  const LayerInputWeights& weights = weights_.layers[layer].input;
  const int rows = step_.rows[layer].query;
  const int width = plan_.layer_inputs.width;
  const float epsilon = plan_.norm_epsilon;

  const Rows input = work_.looked_up(rows, width);
  const Rows projected = work_.input_parts(rows, width);
  backend_.embed({weights_.layer_inputs, step_.lookups + int64_t{layer} * step_.total_rows(),
                  plan_.layer_inputs.table_scale, input});
  backend_.linear({work_.embedded(rows, plan_.hidden), std::array{weights.embedding.into(projected)}});
  backend_.add_update({input, projected, weights.norm, epsilon});

  // The gate reads the stream as it is, without a norm.
  const Rows stream = work_.streams(rows, plan_.hidden);
  const Rows copy = work_.normed(rows, plan_.hidden);
  const Rows update = work_.update(rows, plan_.hidden);
  const Rows gates = work_.input_gates(rows, width);
  backend_.add_update({stream, update, unfinished_->output_norm, epsilon, nullptr, copy});
  backend_.linear({copy, std::array{weights.gate.into(gates)}});
  backend_.gate_rows({gates, input, plan_.layers[layer].ffn.activation, gates});
  backend_.linear({gates, std::array{weights.down.into(update)}});
  backend_.add_update({stream, update, weights.output_norm, epsilon, weights.stream_scale});
  unfinished_rows_ = 0;
}

void Forward::recall_ngrams(int layer) {
  const NgramPlan& ngrams = plan_.ngrams;
  std::vector<Product> products;
  RotateStore store = prepare_store(plan_.layers[layer].reads.front().cache, products);
  const int rows = store.keys.input.rows;
  if (rows == 0) return;

  const int width = ngrams.lookups() * ngrams.dim;
  backend_.embed({weights_.ngrams, step_.lookups, 1, work_.looked_up(rows * ngrams.lookups(), ngrams.dim)});
  backend_.add_update({.sums = work_.looked_up(rows, width), .copy = work_.embedded(rows, width)});
  backend_.linear({work_.embedded(rows, width), products});
  backend_.gate_by_match(
      {work_.normed(rows, plan_.hidden), store.keys.input, store.values.input, store.epsilon});
  // The window keeps the gated values twice: normalised, as its keys, and as they are.
  store.keys.input = store.values.input;
  backend_.rotate_store(store);

  const int outputs = step_.rows[layer].query;
  if (outputs == 0) return;
  backend_.convolve({step_.spans_of(outputs), store.cache, weights_.layers[layer].convolution, ngrams.taps,
                     ngrams.orders.back(), work_.update(outputs, plan_.hidden)});
}

}  // namespace hysparse
