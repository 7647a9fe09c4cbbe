// What a policy may ask of a model.
#include <algorithm>

#include "checkpoint/policy_file.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/stored_matrix.h"

namespace hysparse {
namespace {

constexpr int kMostFrozenHeads = 64;  // the bits of Span::frozen_heads

class PolicyFitter {
 public:
  PolicyFitter(const Plan& plan, const std::string& origin) : plan_(plan), origin_(origin) {}

  void fit(DepthPolicy& depth) const {
    const int layers = plan_.layer_count();
    if (depth.max_layers == 0) depth.max_layers = layers;
    if (depth.min_layers == 0) depth.min_layers = std::max(1, depth.max_layers / 2);
    if (depth.max_layers > layers)
      refuse("max_layers", "is ", depth.max_layers, ", but the model has ", layers);
    if (depth.min_layers > layers)
      refuse("min_layers", "is ", depth.min_layers, ", but the model has ", layers);
  }

  void fit(const HeadPolicy& heads) const {
    for (const CachePlan& cache : plan_.caches) {
      if (cache.heads > kMostFrozenHeads)
        refuse("attention", "needs at most ", kMostFrozenHeads, " KV heads");
      const auto differs = [&](const CachePlan& other) {
        return other.grows() && (other.key.dim != cache.key.dim || other.value.dim != cache.value.dim);
      };
      if (cache.grows() && std::ranges::any_of(plan_.caches, differs))
        refuse("attention", "needs heads of one size in all layers with full attention");
    }
    for (const auto& [layer, frozen] : heads.frozen) {
      require_heads("attention.frozen_heads", layer, frozen);
      if (std::ssize(frozen) > heads.most_frozen_of(kv_heads("attention.frozen_heads", layer)))
        refuse("attention.frozen_heads", "has more of layer ", layer, " than max_head_skip_ratio allows");
    }
  }

  void fit(const SelectionPolicy& selection) const {
    const int heads = kv_heads("selection.anchors", selection.anchors.front());
    for (const int anchor : selection.anchors) kv_heads("selection.anchors", anchor);
    if (std::ranges::any_of(plan_.caches,
                            [&](const CachePlan& cache) { return cache.grows() && cache.heads != heads; }))
      refuse("selection", "needs equally many KV heads in all layers with full attention");
    for (const auto& [layer, sources] : selection.heads) {
      require_heads("selection.heads", layer, sources);
      if (std::ssize(sources) != heads) refuse("selection.heads", "must list ", heads, " for layer ", layer);
    }
  }

  void fit(FfnPolicy& ffn) const {
    if (ffn.expert_mass < 1 && !any_ffn(&FfnPlan::routed))
      refuse("ffn.expert_mass", "needs a mixture of experts");
    if (!ffn.skips_neurons()) return;
    if (!any_ffn([](const FfnPlan& plan) { return plan.dense_width > 0 && plan.gated(); }))
      refuse("ffn",
             "can skip neurons only of a gated FFN that every token takes; for experts, set expert_mass");
    if (any_ffn([&](const FfnPlan& plan) { return plan.dense_width % ffn.group_size != 0; }))
      refuse("ffn.group_size", "must divide the width of every FFN");
    for (const auto& [key, values] : {std::pair{"ffn.activation_threshold", &ffn.thresholds},
                                      {"ffn.top_k_share", &ffn.kept_shares},
                                      {"ffn.max_neuron_skip_ratio", &ffn.most_skipped}}) {
      if (values->size() > 1 && values->size() != plan_.layers.size())
        refuse(key, "has ", values->size(), " values, but the model has ", plan_.layers.size(), " layers");
    }
  }

  void require_sparse_layer(const Policy& policy) const {
    for (int layer = 0; layer < plan_.layer_count(); ++layer) {
      if (prefills_sparsely(plan_, policy, layer)) return;
    }
    refuse("selection.prefill", "needs a layer with full attention that makes no selection of its own");
  }

  void require_layer(const char* key, int layer) const {
    if (layer >= plan_.layer_count())
      refuse(key, "names layer ", layer, ", but the model's are 0 to ", plan_.layer_count() - 1);
  }

  template <typename... Parts>
  [[noreturn]] void refuse(const char* key, const Parts&... parts) const {
    fail(ErrorKind::invalid_argument, origin_, ": ", key, " ", parts...);
  }

 private:
  template <typename Test>
  bool any_ffn(Test test) const {
    return std::ranges::any_of(plan_.layers, test, &LayerPlan::ffn);
  }

  int kv_heads(const char* key, int layer) const {
    require_layer(key, layer);
    const CachePlan& cache = plan_.cache_of(plan_.layers[layer]);
    if (!cache.grows()) refuse(key, "names layer ", layer, ", which reads only a window");
    return cache.heads;
  }

  void require_heads(const char* key, int layer, const std::vector<int>& heads) const {
    const int count = kv_heads(key, layer);
    for (const int head : heads) {
      if (head >= count) refuse(key, "names KV head ", head, ", but layer ", layer, " has ", count);
    }
  }

  const Plan& plan_;
  const std::string& origin_;
};

}  // namespace

Policy fit_policy(Policy policy, const Plan& plan, const std::string& origin) {
  const PolicyFitter fitter(plan, origin);
  for (const auto& [key, used] : {std::pair{"strategy", policy.depth.has_value()},
                                  {"attention", policy.heads.has_value()},
                                  {"selection", policy.selection.has_value()},
                                  {"fallback", policy.range.has_value()}}) {
    if (used && !is_ordinary(plan))
      fitter.refuse(key,
                    "needs a model with one residual stream, whose layers each read their own cache whole");
  }
  if (policy.depth) fitter.fit(*policy.depth);
  if (policy.depth && policy.depth->least_gain == 0 && policy.depth->max_layers == plan.layer_count())
    policy.depth.reset();
  if (policy.heads) fitter.fit(*policy.heads);
  if (policy.selection) fitter.fit(*policy.selection);
  if (policy.prefill) fitter.require_sparse_layer(policy);
  if (policy.ffn) fitter.fit(*policy.ffn);
  if (policy.range) fitter.require_layer("fallback.layer", policy.range->layer);
  return policy;
}

std::vector<GatePredictor> read_predictors(const std::filesystem::path& path, const Plan& plan) {
  const Safetensors file = Safetensors::single_file(path);
  const auto read = [&](const std::string& name, MatrixShape shape) {
    return open_matrix(file, {}, name, shape).read();
  };
  const StoredTensor& version = file.at("version");
  const Matrix stated{{1, 1}, {}, version.data()};
  if (version.dtype != "F32" || version.bytes != sizeof(float) || floats_of(stated).front() != kPolicyVersion)
    version.refuse("is not ", kPolicyVersion, "; the predictor needs a newer hysparse");
  std::vector<GatePredictor> predictors(plan.layers.size());
  for (int layer = 0; layer < plan.layer_count(); ++layer) {
    const std::string prefix = concat("layers.", layer, ".");
    if (!file.has(prefix + "first")) continue;
    const Dimensions& dimensions = file.at(prefix + "first").dimensions;
    const int rank = dimensions.empty() ? 1 : std::max(1, static_cast<int>(dimensions.front()));
    predictors[layer] = {read(prefix + "first", {rank, plan.hidden}),
                         read(prefix + "second", {plan.layers[layer].ffn().dense_width, rank})};
  }
  return predictors;
}

}  // namespace hysparse
