#include "compress/calibration/candidates.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <set>

#include "base/fail.h"
#include "compress/calibration/fitting.h"

namespace hysparse::calibration {
namespace {

std::string percent(double share) { return concat(std::lround(100 * share), "%"); }

class SweepMaker {
 public:
  explicit SweepMaker(const Findings& findings)
      : findings_(findings), plan_(findings.plan), seen_(findings.seen), context_(findings.context) {}

  std::vector<Sweep> sweeps;

  void add_depths() {
    const int layers = plan_.layer_count();
    const DepthPolicy fitted = fit_depth(seen_);
    std::vector<int> depths;
    // In 24ths of the model. A prompt's rows skip the last layer anyway.
    for (const int part : {2, 3, 4, 6, 9, 12, 18}) {
      const int depth = layers - std::max(2, layers * part / 24);
      if (depth >= fitted.min_layers && (depths.empty() || depth < depths.back())) depths.push_back(depth);
    }
    const auto fixed = [](int depth, bool decode) {
      return Candidate{concat(depth, " layers"),
                       {.depth = DepthPolicy{.min_layers = depth, .max_layers = depth, .decode = decode}}};
    };
    add("fixed depth", Part::depth, depths, [&](int depth) { return fixed(depth, false); });
    add("dynamic depth", Part::depth, depths, [&](int depth) {
      return Candidate{concat(depth, " layers on average"),
                       with_gain(fitted, gain_for(seen_, fitted, depth))};
    });
    add("fixed depth, in decode too", Part::depth, depths, [&](int depth) { return fixed(depth, true); });
  }

  void add_windows() {
    const auto freezing = [&](HeadsByLayer heads, float share) {
      HeadPolicy window = window_for(context_);
      window.frozen = std::move(heads);
      return Candidate{concat(percent(share), ", ", window.recent_tokens, " tokens"), {.heads = window}};
    };
    const std::vector shares{0.15F, 0.3F, 0.45F, 0.6F, 0.8F};
    add("local layers", Part::windows, shares,
        [&](float share) { return freezing(most_local_layers(seen_, share), share); });
    add("local heads", Part::windows, shares,
        [&](float share) { return freezing(most_local_heads(seen_, share), share); });
    add("settled heads", Part::windows, std::vector{0.25F, 0.5F}, [&](float share) {
      return Candidate{"up to " + percent(share),
                       {.heads = HeadPolicy{.entropy_threshold = 0.85F,
                                            .most_frozen = share,
                                            .recent_tokens = window_for(context_).recent_tokens}}};
    });
  }

  void add_selections() {
    std::set<int, std::greater<>> counts;
    for (const int part : {3, 4, 5, 6, 8, 12})
      counts.insert(ceil_div(static_cast<int>(findings_.anchors.size()), part));
    for (const int count : counts) {
      add(concat("pooled selection, ", count, count == 1 ? " anchor" : " anchors"), Part::selection,
          std::vector{8, 16, 32, 64}, [&](int part) {
            const SelectionPolicy selection = pooled_selection(anchors(count), context_ / part);
            return Candidate{concat(selection.keys.max_tokens, " tokens"), {.selection = selection}};
          });
    }
    add("adaptive selection", Part::selection, std::vector{0.25F, 0.1F, 0.03F}, [&](float share) {
      SelectionPolicy selection = by_head(std::max(1, plan_.layer_count() / 4));
      selection.keys = {
          .share = share, .min_tokens = 64, .max_tokens = std::clamp(context_ / 16, 2048, 8192)};
      selection.entropy_weight = 0.5F;
      return Candidate{percent(share) + " of the context", {.selection = selection}};
    });
  }

  void add_prefills() {
    add("sparse prefill", Part::prefill, std::vector{0.3F, 0.2F, 0.15F, 0.1F, 0.05F}, [&](float share) {
      const int least = round_up(static_cast<int>(share * static_cast<float>(context_) / 4), kPooledBlock);
      return Candidate{percent(share) + " of the blocks",
                       {.prefill = PrefillPolicy{{.share = share,
                                                  .min_tokens = least,
                                                  .max_tokens = 1 << 20,
                                                  .recent_tokens = std::clamp(context_ / 16, 32, 256)}}}};
    });
  }

  void add_ffns() {
    add("fewer experts", Part::ffn, std::vector{0.9F, 0.75F, 0.6F}, [](float mass) {
      return Candidate{percent(mass) + " of their weight",
                       {.ffn = FfnPolicy{.expert_mass = mass, .prefill = true}}};
    });
    const auto add_neurons = [&](const char* method, int group, const std::string& path) {
      add(method, Part::ffn, std::vector{0.85F, 0.7F, 0.5F, 0.3F}, [&](float share) {
        return Candidate{percent(share) + " kept",
                         {.ffn = FfnPolicy{.kept_shares = {share}, .group_size = group, .predictor = path}}};
      });
    };
    add("neurons over a threshold", Part::ffn, std::vector{0.15F, 0.3F, 0.5F}, [](float threshold) {
      return Candidate{concat(threshold),
                       {.ffn = FfnPolicy{.thresholds = {threshold}, .most_skipped = {0.7F}}}};
    });
    add_neurons("top neurons", 1, "");
    add_neurons("top groups of 16", 16, "");
    if (!findings_.predictor.empty()) add_neurons("predicted neurons", 1, findings_.predictor);
  }

  // Its layers are scaled to this model's. What belongs to the other model's weights is fitted anew.
  void add_start(const PolicyFile& start) {
    Policy policy = start.policy;
    const int theirs = start.model
                           ? start.model->layers
                           : std::max(plan_.layer_count(), policy.depth ? policy.depth->max_layers : 0);
    const auto scaled = [&](int layers) { return ceil_div(layers * plan_.layer_count(), theirs); };
    const auto add_one = [&](Part part, const char* name, Policy own) {
      own.warmup_tokens = policy.warmup_tokens;
      own.bucket_size = policy.bucket_size;
      add("the starting policy", part, std::vector{own}, [&](const Policy& each) {
        return Candidate{name, each};
      });
    };
    if (policy.depth) {
      const DepthPolicy fitted = fit_depth(seen_);
      DepthPolicy& depth = *policy.depth;
      depth.min_layers = std::max(fitted.min_layers, round_up(scaled(depth.min_layers), fitted.check_every));
      depth.max_layers = depth.max_layers > 0 ? std::max(depth.min_layers, scaled(depth.max_layers)) : 0;
      depth.check_every = fitted.check_every;
      if (!depth.estimates.empty()) depth.estimates = fitted.estimates;
      add_one(Part::depth, "depth", {.depth = depth});
    }
    if (policy.heads && !policy.heads->frozen.empty()) policy.heads->frozen = most_local_heads(seen_, 0.5);
    if (policy.heads) add_one(Part::windows, "windows", {.heads = policy.heads});
    if (policy.selection) {
      const SelectionPolicy fitted = by_head(scaled(static_cast<int>(policy.selection->anchors.size())));
      policy.selection->anchors = fitted.anchors;
      if (!policy.selection->pooled) policy.selection->heads = fitted.heads;
      add_one(Part::selection, "selection", {.selection = policy.selection});
    }
    if (policy.prefill) add_one(Part::prefill, "prefill", {.prefill = policy.prefill});
    if (!policy.ffn) return;
    for (LayerValues* values :
         {&policy.ffn->thresholds, &policy.ffn->kept_shares, &policy.ffn->most_skipped}) {
      if (values->size() > 1)
        *values = {std::reduce(values->begin(), values->end()) / static_cast<float>(values->size())};
    }
    policy.ffn->predictor.clear();
    add_one(Part::ffn, "FFN", {.ffn = policy.ffn});
  }

 private:
  std::vector<int> anchors(int count) const {
    std::vector<int> best = findings_.anchors;
    best.resize(std::min<size_t>(count, best.size()));
    std::ranges::sort(best);
    return best;
  }

  SelectionPolicy by_head(int count) const {
    return {.anchors = anchors(count), .heads = map_heads(seen_, anchors(count))};
  }

  Policy with_gain(DepthPolicy depth, float gain) const {
    depth.least_gain = gain;
    return {.depth = depth,
            .min_confidence = static_cast<float>(simulate_exits(seen_, depth).confidence / 2)};
  }

  // It would pass every trial, and its cost in longer contexts would be unknown.
  bool reads_all_keys(const Policy& policy) const {
    if (const auto& selection = policy.selection) {
      return selection->anchors.empty() || selection->anchors.size() == findings_.anchors.size() ||
             selection->keys.least() + selection->keys.recent_tokens >= context_;
    }
    if (const Tiles tiles = sparse_tiles(policy, context_); policy.prefill) return tiles.begin == tiles.end;
    const auto& heads = policy.heads;
    return heads && ((heads->frozen.empty() && !policy.watches_warmup()) ||
                     heads->first_tokens + heads->recent_tokens >= context_ ||
                     std::ranges::none_of(plan_.caches, [&](const CachePlan& cache) {
                       return cache.grows() && heads->most_frozen_of(cache.heads) > 0;
                     }));
  }

  // A setting that the model does not allow, or that skips nothing in it, is left out.
  template <typename Setting, typename Make>
  void add(const std::string& method, Part part, const std::vector<Setting>& settings, Make make) {
    Sweep sweep{method, part};
    for (const Setting& setting : settings) {
      Candidate candidate = make(setting);
      const std::optional<FfnPolicy>& ffn = candidate.policy.ffn;
      if (reads_all_keys(candidate.policy) || (ffn && ffn->skips_neurons() && !findings_.by_neuron)) continue;
      if (!sweep.levels.empty() && sweep.levels.back().setting == candidate.setting) continue;
      try {
        candidate.policy = fit_policy(candidate.policy, plan_, method);
      } catch (const Error&) {
        continue;
      }
      if (const auto& heads = candidate.policy.heads)
        candidate.windowed_layers = candidate.policy.watches_warmup()
                                        ? 1
                                        : 1.0 * static_cast<int>(heads->frozen.size()) / plan_.layer_count();
      if (candidate.policy.skips()) sweep.levels.push_back(std::move(candidate));
    }
    if (!sweep.levels.empty()) sweeps.push_back(std::move(sweep));
  }

  const Findings& findings_;
  const Plan& plan_;
  const Observation& seen_;
  int context_;
};

}  // namespace

std::vector<Sweep> sweeps_for(const Findings& findings, const PolicyFile* start) {
  SweepMaker maker(findings);
  if (start == nullptr || start->policy.selection) maker.add_selections();
  if (start == nullptr || start->policy.prefill) maker.add_prefills();
  if (start == nullptr || start->policy.depth) maker.add_depths();
  if (start == nullptr || start->policy.heads) maker.add_windows();
  if (start != nullptr) maker.add_start(*start);
  if (start == nullptr || start->policy.ffn) maker.add_ffns();
  return maker.sweeps;
}

HeadPolicy window_for(int context) {
  return {.recent_tokens = std::max(256, static_cast<int>(std::bit_ceil<unsigned>(context / 32)))};
}

SelectionPolicy pooled_selection(std::vector<int> anchors, int tokens) {
  const int rounded = std::clamp(static_cast<int>(std::bit_ceil<unsigned>(tokens)), 2 * kPooledBlock, 16384);
  return {.anchors = std::move(anchors),
          .keys = {.max_tokens = rounded, .recent_tokens = std::clamp(rounded / 4, 128, 512)},
          .pooled = true};
}

Policy combined(Policy policy, const Policy& part) {
  if (part.depth) policy.depth = part.depth;
  if (part.heads) policy.heads = part.heads;
  if (part.selection) policy.selection = part.selection;
  if (part.prefill) policy.prefill = part.prefill;
  if (part.ffn) policy.ffn = part.ffn;
  if (part.depth || part.watches_warmup()) policy.warmup_tokens = part.warmup_tokens;
  policy.bucket_size = std::max(policy.bucket_size, part.bucket_size);
  policy.min_confidence = std::max(policy.min_confidence, part.min_confidence);
  return policy;
}

}  // namespace hysparse::calibration
