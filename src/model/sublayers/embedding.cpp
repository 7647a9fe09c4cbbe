#include "model/sublayers/sublayers.h"

namespace hysparse {
namespace {

Rows embed_tokens(Pass& pass, const Weight* table) {
  const Rows streams = pass.residual.streams(pass.step.total_rows());
  pass.backend.embed({table, pass.step.tokens, pass.plan.embedding_scale, streams});
  return streams;
}

class Embedding final : public Sublayer {
 public:
  Embedding(const Weight* table, const float* any_query) : table_(table), any_query_(any_query) {}

  int64_t scratch_bytes(DType /*type*/) const override { return 0; }

  void run(Pass& pass) const override {
    const Plan& plan = pass.plan;
    const Rows streams = embed_tokens(pass, table_);
    if (plan.layers.front().find<LayerInputPlan>() != nullptr)
      pass.backend.add_update({.sums = streams, .copy = pass.work.embedded(streams.rows, plan.hidden)});
    if (!plan.residual_blocks) return;
    // A mix of one block only normalises it. The result then opens block 0.
    pass.backend.mix_blocks({.blocks = streams,
                             .count = 1,
                             .query = any_query_,
                             .epsilon = plan.norm_epsilon,
                             .output = pass.residual.write(streams.rows, nullptr, 0)});
  }

 private:
  const Weight* table_;
  const float* any_query_;
};

// Finds the model's state in the workspace's `normed`, and treats its projection as an update.
class DraftEmbedding final : public Sublayer {
 public:
  DraftEmbedding(Loader& load, const std::string& prefix, int hidden, const float* model_norm)
      : hidden_(hidden),
        table_(embedding_table(load)),
        state_(load.matrix(prefix + "proj.weight")),
        embedding_(load.projection(prefix + "embedding")),
        model_norm_(model_norm),
        state_norm_(load.vector(prefix + "state_norm.weight")) {}

  int64_t scratch_bytes(DType type) const override { return bytes_of(type, hidden_); }

  void run(Pass& pass) const override {
    const Rows streams = embed_tokens(pass, table_);
    const Rows state = pass.work.normed(streams.rows, hidden_);
    if (embedding_.weight != nullptr) {
      const float epsilon = pass.plan.norm_epsilon;
      const Rows normed = pass.scratch.take(streams.rows, hidden_);
      pass.backend.mix_norm(
          {.streams = streams, .norm_weight = embedding_.head_norm, .epsilon = epsilon, .output = normed});
      pass.linear(normed, embedding_.into(streams));
      pass.backend.scale_columns({state, model_norm_, normed});
      pass.backend.rotate_store(
          {.queries = {normed, hidden_, state_norm_}, .query_output = state, .epsilon = epsilon});
    }
    pass.linear(state, {state_, nullptr, pass.residual.write(streams.rows, nullptr, 0)});
  }

 private:
  int hidden_;
  const Weight* table_;
  const Weight* state_;
  Projection embedding_;
  const float* model_norm_;
  const float* state_norm_;
};

}  // namespace

const Weight* embedding_table(Loader& load) { return load.matrix(kEmbeddingsName, WeightUse::table); }

Loaded load_embedding(Loader& load, const ModelWeights& model) {
  return std::make_shared<Embedding>(embedding_table(load), model.head_input.block_query);
}

Loaded load_draft_input(Loader& load, const DrafterPlan& plan, const ModelWeights& model) {
  return std::make_shared<DraftEmbedding>(load, kDrafterPrefix, plan.plan->hidden,
                                          model.head_input.input_norm);
}

}  // namespace hysparse
