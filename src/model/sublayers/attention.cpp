#include <algorithm>

#include "model/sublayers/mixer.h"

namespace hysparse {
namespace {

int rows_that_read_selection(const Pass& pass) {
  for (int later = pass.layer + 1; later < pass.plan.layer_count(); ++later) {
    const auto* attention = pass.plan.layers[later].find<AttentionPlan>();
    if (attention == nullptr || attention->index) continue;
    if (attention->reads.front().sparse) return pass.step.rows[later].query;
    if (attention->selection) break;
  }
  return 0;
}

// Its plan comes from the pass, since a policy can make reads sparse.
class AttentionSublayer final : public Mixer {
 public:
  AttentionSublayer(const Loading& at, const AttentionPlan& plan) : Mixer(at) {
    const std::string prefix = at.prefix + "self_attn.";
    const Plan& model = at.site.plan;
    query_ = at.load.projection(prefix + "q");
    output_ = at.load.projection(prefix + "o");
    columns_ = int64_t{plan.heads} * plan.cache(model).value.dim;
    if (plan.index) first_lists_ = at.load.put(std::vector<int32_t>(plan.cache(model).heads));
    for (const ReadPlan& read : plan.reads) {
      const CachePlan& cache = model.caches[read.cache];
      const std::string name = prefix + (reads_.empty() ? "" : "window_");
      reads_.push_back({at.load.vector(name + "sinks"), at.load.projection(name + "gate")});
      columns_ += plan.heads * cache.key.dim + plan.gate_width(model, read);
      if (cache.layer != at.site.layer) continue;
      columns_ += cache.bridged() ? 0 : cache.entry_elements();
      const std::string own = prefix + cache.prefix;
      at.weights.caches[read.cache] = {{.input_norm = at.load.vector(own + "kv_norm.weight"),
                                        .block_query = at.load.vector(own + "kv_query")},
                                       at.load.projection(own + "k"),
                                       at.load.projection(own + "v")};
    }
  }

 private:
  struct ReadWeights {
    const float* sinks = nullptr;
    Projection gate;
  };
  struct Projected {
    Rows queries;
    Rows gates;
  };

  int64_t own_scratch_bytes(DType type) const override { return bytes_of(type, columns_); }

  void mix(Pass& pass, const Rows& input) const override {
    const AttentionPlan& plan = pass.plan.layers[pass.layer].attention();
    const std::vector<Projected> projected = project(pass, plan, input);
    if (plan.cache(pass.plan).rounded && plan.cache(pass.plan).layer == pass.layer) round_entries(pass, plan);
    const int rows = pass.rows().query;
    if (rows == 0) return;
    if (plan.index) select(pass, plan, *plan.index, projected.front().queries);
    const Rows attended = pass.scratch.take(rows, plan.heads * plan.cache(pass.plan).value.dim);
    for (size_t index = 0; index < plan.reads.size(); ++index) {
      const ReadPlan& read = plan.reads[index];
      attend(pass, index == 0 ? plan.selection : std::nullopt,
             {.queries = projected[index].queries,
              .spans = pass.step.spans_of(rows),
              .cache = pass.storage.view(read.cache),
              .window = pass.plan.caches[read.cache].window,
              .selection = read.sparse ? pass.selection : SelectionView(),
              .scale = plan.score_scale,
              .sinks = reads_[index].sinks,
              .gates = projected[index].gates,
              .accumulate = index > 0,
              .output = attended,
              .squared = read.squared,
              .selection_heads = first_lists_});
    }
    pass.linear(attended, output_.into(output(pass)));
  }

  // Queries, gates, and the keys and values of the layer's own cache, from one pass over the input.
  std::vector<Projected> project(Pass& pass, const AttentionPlan& plan, const Rows& input) const {
    const int rows = pass.rows().query;
    const int dim = plan.cache(pass.plan).key.dim;
    std::vector<Product> products;
    std::vector<Projected> projected;
    RotateStore op;
    for (const ReadPlan& read : plan.reads) {
      const CachePlan& cache = pass.plan.caches[read.cache];
      if (cache.layer == pass.layer && !cache.bridged()) op = prepare_store(pass, read.cache, products);
      projected.push_back({pass.scratch.take(rows, plan.heads * dim),
                           pass.scratch.take(rows, plan.gate_width(pass.plan, read))});
    }
    if (rows > 0) products.push_back(query_.into(projected.front().queries));
    for (size_t read = 0; rows > 0 && read < plan.reads.size(); ++read) {
      if (projected[read].gates) products.push_back(reads_[read].gate.into(projected[read].gates));
    }
    if (products.empty()) return projected;
    pass.linear(input.slice(0, products.front().output.rows), products);

    // The first read's queries are finished in place, so they go last.
    for (size_t read = plan.reads.size(); read-- > 0; op = {}) {
      const int rotation = plan.reads[read].rotation;
      if (rows > 0 && (read > 0 || rotation != kNoRotation || plan.query_norm)) {
        op.queries = {projected.front().queries, dim, query_.head_norm, pass.angles(rotation, rows)};
        op.query_output = projected[read].queries;
        op.epsilon = pass.plan.head_norm_epsilon();
      }
      if (op.queries.input || op.keys.input) pass.backend.rotate_store(op);
    }
    return projected;
  }

  static CacheView unrounded_keys(const Pass& pass, const AttentionPlan& plan) {
    const int cache = plan.cache(pass.plan).unrounded;
    return cache != kNoCache ? pass.storage.view(cache) : CacheView();
  }

  static void round_entries(Pass& pass, const AttentionPlan& plan) {
    pass.backend.round_entries({pass.storage.view(plan.reads.front().cache), unrounded_keys(pass, plan),
                                pass.rows().input, pass.step.growing_slots});
  }

  static void select(Pass& pass, const AttentionPlan& plan, const IndexPlan& index, const Rows& queries) {
    pass.selection = pass.work.selection;
    pass.selection.capacity = index.capacity();
    pass.backend.index({index, queries, pass.step.spans_of(queries.rows),
                        pass.storage.view(plan.reads.front().cache), unrounded_keys(pass, plan),
                        pass.work.pool, pass.selection});
  }

  static void attend(Pass& pass, const std::optional<SelectionPlan>& selection, Attend op) {
    pass.before(op);
    if (const int selecting = selection ? rows_that_read_selection(pass) : 0; selection && selecting > 0) {
      AttendSelect both{op, *selection, selecting, pass.work.selection};
      both.output.capacity = selection->capacity();
      pass.before(both);
      pass.backend.attend_select(both);
      pass.selection = both.output;
    } else if (std::ranges::none_of(pass.hooks, [&](Hooks* each) { return each->instead(pass, op); })) {
      pass.backend.attend(op);
    }
    pass.after(op);
  }

  Projection query_;
  Projection output_;
  std::vector<ReadWeights> reads_;
  const int32_t* first_lists_ = nullptr;  // zeros, if an index makes one list for all KV heads
  int64_t columns_ = 0;
};

}  // namespace

Loaded load_sublayer(const Loading& at, const AttentionPlan& plan) {
  return std::make_shared<AttentionSublayer>(at, plan);
}

}  // namespace hysparse
