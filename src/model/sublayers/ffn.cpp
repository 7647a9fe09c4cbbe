#include <algorithm>
#include <array>

#include "model/sublayers/sublayers.h"

namespace hysparse {
namespace {

// 0 if the layer skips no neurons.
int skipped_together(const Loading& at) {
  const std::optional<FfnPolicy>& policy = at.policy.ffn;
  return policy && policy->most_groups_skipped(at.site.plan, at.site.layer) > 0 ? policy->group_size : 0;
}

// A dense FFN as three products, for weights that have Extras.
class UnfusedFfn final : public Sublayer {
 public:
  UnfusedFfn(const Loading& at, const FfnPlan& plan)
      : plan_(plan),
        junction_(at.load.junction(at.prefix, kFfnJunction)),
        gate_(at.load.projection(at.prefix + "mlp.gate")),
        up_(at.load.projection(at.prefix + "mlp.up")),
        down_(at.load.projection(at.prefix + "mlp.down")) {}

  static bool suits(const Loading& at, const FfnPlan& plan) {
    const auto needs_extras = [&](const char* name) {
      return at.load.needs_extras(at.prefix + "mlp." + name + "_proj.weight");
    };
    return plan.gated() && !plan.routed() && skipped_together(at) == 0 &&
           std::ranges::any_of(std::array{"gate", "up", "down"}, needs_extras);
  }

  int64_t scratch_bytes(DType type) const override {
    return bytes_of(type, plan_.dense_width) + bytes_of(DType::f32, plan_.dense_width);
  }

  void run(Pass& pass) const override {
    const int rows = pass.rows().query;
    const Rows gates = pass.scratch.take(rows, plan_.dense_width);
    const Rows values = pass.scratch.take(rows, plan_.dense_width, DType::f32);
    pass.linear(pass.residual.read(junction_, rows), std::array{gate_.into(gates), up_.into(values)});
    pass.backend.gate_rows({gates, values, plan_.activation, gates});
    pass.linear(gates, down_.into(pass.update(junction_)));
  }

 private:
  FfnPlan plan_;
  Junction junction_;
  Projection gate_;
  Projection up_;
  Projection down_;
};

GatedWeights load_dense(const Loading& at, const FfnPlan& plan) {
  const std::string prefix = at.prefix + (plan.routed() ? "mlp.shared_expert." : "mlp.");
  if (!plan.gated())
    return {at.load.matrix(prefix + "up_proj.weight"), at.load.matrix(prefix + "down_proj.weight")};
  const int group = skipped_together(at);
  const auto [gate_up, down] = group == 0 ? std::pair{WeightUse::gate_up, WeightUse::product}
                               : group == 1
                                   ? std::pair{WeightUse::gate_up_by_neuron, WeightUse::down_by_neuron}
                                   : std::pair{WeightUse::gate_up_by_group, WeightUse::down_by_group};
  return {at.load.matrix(prefix + "gate_proj.weight", gate_up, prefix + "up_proj.weight"),
          at.load.matrix(prefix + "down_proj.weight", down)};
}

class FfnSublayer final : public Sublayer {
 public:
  FfnSublayer(const Loading& at, const FfnPlan& plan, const std::string& mlp)
      : plan_(plan),
        hidden_(at.site.plan.hidden),
        junction_(at.load.junction(at.prefix, kFfnJunction)),
        dense_(load_dense(at, plan)),
        experts_{at.load.matrix(mlp + "experts.gate_up_proj",
                                plan.gated() ? WeightUse::gate_up : WeightUse::product),
                 at.load.matrix(mlp + "experts.down_proj"), at.load.vector(mlp + "experts.gate_up_proj_bias"),
                 at.load.vector(mlp + "experts.down_proj_bias")},
        route_{.router = at.load.matrix(mlp + "gate.weight"),
               .bias = at.load.vector(mlp + "gate.e_score_correction_bias"),
               .plan = plan.routing,
               .scales = at.load.vector(mlp + "expert_scales")},
        dense_gate_(at.load.matrix(mlp + "shared_expert_gate.weight")),
        router_norm_(at.load.vector(mlp + "router_norm.weight")),
        experts_norm_(at.load.vector(mlp + "experts_norm.weight")),
        dense_output_norm_(at.load.vector(mlp + "dense_output_norm.weight")),
        experts_output_norm_(at.load.vector(mlp + "experts_output_norm.weight")) {}

  int64_t scratch_bytes(DType type) const override {
    const int64_t apart = plan_.joining == Joining::normalised ? hidden_ : 0;
    return bytes_of(DType::f32, 2 * plan_.routing.chosen + 1 + apart) + bytes_of(type, 2 * apart);
  }

  void run(Pass& pass) const override {
    const int rows = pass.rows().query;
    Route route = route_;
    route.experts = pass.scratch.take(rows, plan_.routing.chosen, DType::f32).as<int32_t>();
    route.weights = pass.scratch.take(rows, plan_.routing.chosen, DType::f32).as<float>();
    if (plan_.joining == Joining::normalised) return run_apart(pass, route);
    route.input = pass.residual.read(junction_, rows);
    const Rows gates = pass.scratch.take(rows, dense_gate_ != nullptr ? 1 : 0, DType::f32);
    if (gates) pass.linear(route.input, {dense_gate_, nullptr, gates});
    if (plan_.routed()) choose(pass, route);
    feed(pass, route,
         {.input = route.input,
          .dense = dense_,
          .experts = experts_,
          .output = pass.update(junction_),
          .dense_gates = gates.as<float>()});
  }

 private:
  void run_apart(Pass& pass, Route& route) const {
    Backend& backend = pass.backend;
    const int rows = pass.rows().query;
    const float epsilon = pass.plan.norm_epsilon;
    const Rows unit = pass.scratch.take(rows, hidden_);
    const Rows sums = pass.scratch.take(rows, hidden_, DType::f32);
    const Rows input = pass.residual.read(junction_, rows, unit);
    const Rows update = pass.update(junction_);
    feed(pass, route, {.input = input, .dense = dense_, .output = update});
    backend.add_update({.sums = sums,
                        .update = update,
                        .update_norm = dense_output_norm_,
                        .epsilon = epsilon,
                        .opens = true});
    route.input = pass.scratch.take(rows, hidden_);
    backend.scale_columns({unit, router_norm_, route.input});
    choose(pass, route);
    backend.scale_columns({unit, experts_norm_, input});
    feed(pass, route, {.input = input, .experts = experts_, .output = unit});
    backend.add_update({.sums = sums,
                        .update = unit,
                        .update_norm = experts_output_norm_,
                        .epsilon = epsilon,
                        .copy = update});
  }

  static void choose(Pass& pass, Route& route) {
    pass.before(route);
    pass.backend.route(route);
  }

  void feed(Pass& pass, const Route& route, const FeedForward& whole) const {
    int group = whole.input.rows;
    for (const Hooks* hooks : pass.hooks) group = hooks->most_ffn_rows(group);
    for (int first = 0; first < whole.input.rows; first += group) {
      FeedForward op = whole;
      op.activation = plan_.activation;
      op.input = whole.input.slice(first, std::min(group, whole.input.rows - first));
      op.output = whole.output.slice(first, op.input.rows);
      if (op.dense_gates != nullptr) op.dense_gates += first;
      if (op.experts) {
        op.chosen = plan_.routing.chosen;
        op.chosen_experts = route.experts + int64_t{first} * op.chosen;
        op.chosen_weights = route.weights + int64_t{first} * op.chosen;
      }
      pass.before(op, first);
      pass.backend.feed_forward(op);
      pass.after(op);
    }
  }

  FfnPlan plan_;
  int hidden_;
  Junction junction_;
  GatedWeights dense_;
  GatedWeights experts_;
  Route route_;  // as far as all steps share it
  const Weight* dense_gate_;
  const float* router_norm_;
  const float* experts_norm_;
  const float* dense_output_norm_;
  const float* experts_output_norm_;
};

}  // namespace

Loaded load_sublayer(const Loading& at, const FfnPlan& plan) {
  if (UnfusedFfn::suits(at, plan)) return std::make_shared<UnfusedFfn>(at, plan);
  return std::make_shared<FfnSublayer>(at, plan, at.prefix + "mlp.");
}

}  // namespace hysparse
