#include "compress/calibration/candidates.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "compress/calibration/fitting.h"

namespace hysparse::calibration {
namespace {

std::string percent(double share) { return concat(std::lround(100 * share), "%"); }

class LadderMaker {
 public:
  LadderMaker(const Plan& plan, const Observation& seen, int context)
      : plan_(plan), seen_(seen), context_(context) {}

  std::vector<Ladder> ladders;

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

  void add_heads() {
    const std::vector shares{0.25F, 0.4F, 0.55F, 0.7F, 0.85F};
    add("settled heads", Part::attention, shares, [](float share) {
      return Candidate{"up to " + percent(share), {.heads = HeadPolicy{0.85F, share}}};
    });
    add("local heads", Part::attention, shares, [&](float share) {
      return Candidate{percent(share), {.heads = HeadPolicy{.frozen = most_local_heads(seen_, share)}}};
    });
    add("window", Part::attention, std::vector{512}, [&](int tokens) {
      return Candidate{concat(tokens, " tokens"),
                       {.heads = HeadPolicy{.frozen = most_local_heads(seen_, 1), .recent_tokens = tokens}}};
    });
  }

  void add_selections() {
    const SelectionPolicy fitted = fit_selection(seen_, anchor_count());
    const auto adaptive = [&](float share, bool prefill) {
      SelectionPolicy selection = fitted;
      selection.share = share;
      selection.min_tokens = 64;
      selection.max_tokens = 2048;
      selection.entropy_weight = 0.5F;
      selection.edge_boost = prefill ? 2 : 1;
      selection.prefill = prefill;
      return Candidate{percent(share) + " of the context", {.selection = selection}};
    };
    const std::vector shares{0.25F, 0.1F, 0.03F};
    add("adaptive selection", Part::attention, shares, [&](float share) { return adaptive(share, false); });
    // Both are baselines, so neither's loss spares the other its trial.
    for (const int baseline : {512, 128}) {
      add("fixed selection", Part::attention, std::vector{baseline}, [&](int tokens) {
        SelectionPolicy selection = fitted;
        selection.max_tokens = tokens;
        return Candidate{concat("top ", tokens), {.selection = selection}};
      });
    }
    add("adaptive selection, in prefill too", Part::attention, std::vector{0.1F},
        [&](float share) { return adaptive(share, true); });
  }

  void add_ffns(const std::string& predictor) {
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
    if (!predictor.empty()) add_neurons("predicted neurons", 1, predictor);
  }

  // Its layers are scaled to this model's. What belongs to the other model's weights is fitted anew.
  void add_start(const PolicyFile& start) {
    Policy policy = start.policy;
    const int theirs = start.model
                           ? start.model->layers
                           : std::max(plan_.layer_count(), policy.depth ? policy.depth->max_layers : 0);
    const auto scaled = [&](int layers) { return ceil_div(layers * plan_.layer_count(), theirs); };
    const auto add_one = [&](Part part, Policy own) {
      own.warmup_tokens = policy.warmup_tokens;
      own.bucket_size = policy.bucket_size;
      add("the starting policy", part, std::vector{own}, [&](const Policy& each) {
        return Candidate{part == Part::depth ? "depth" : part == Part::ffn ? "FFN" : "attention", each};
      });
    };
    if (policy.depth) {
      const DepthPolicy fitted = fit_depth(seen_);
      DepthPolicy& depth = *policy.depth;
      depth.min_layers = std::max(fitted.min_layers, round_up(scaled(depth.min_layers), fitted.check_every));
      depth.max_layers = depth.max_layers > 0 ? std::max(depth.min_layers, scaled(depth.max_layers)) : 0;
      depth.check_every = fitted.check_every;
      if (!depth.estimates.empty()) depth.estimates = fitted.estimates;
      add_one(Part::depth, {.depth = depth});
    }
    if (policy.heads && !policy.heads->frozen.empty()) policy.heads->frozen = most_local_heads(seen_, 0.5);
    if (policy.selection) {
      const SelectionPolicy fitted =
          fit_selection(seen_, scaled(static_cast<int>(policy.selection->anchors.size())));
      policy.selection->anchors = fitted.anchors;
      policy.selection->heads = fitted.heads;
    }
    if (policy.heads || policy.selection)
      add_one(Part::attention, {.heads = policy.heads, .selection = policy.selection});
    if (!policy.ffn) return;
    for (LayerValues* values :
         {&policy.ffn->thresholds, &policy.ffn->kept_shares, &policy.ffn->most_skipped}) {
      if (values->size() > 1)
        *values = {std::reduce(values->begin(), values->end()) / static_cast<float>(values->size())};
    }
    policy.ffn->predictor.clear();
    add_one(Part::ffn, {.ffn = policy.ffn});
  }

 private:
  int anchor_count() const { return std::max(1, plan_.layer_count() / 4); }

  Policy with_gain(DepthPolicy depth, float gain) const {
    depth.least_gain = gain;
    return {.depth = depth,
            .min_confidence = static_cast<float>(simulate_exits(seen_, depth).confidence / 2)};
  }

  // It would pass every trial, and its cost in longer contexts would be unknown.
  bool reads_all_keys(const Policy& policy) const {
    if (const auto& selection = policy.selection) {
      const int tokens = selection->share > 0 ? selection->min_tokens : selection->max_tokens;
      return selection->anchors.empty() || tokens + selection->recent_tokens >= context_;
    }
    const auto& heads = policy.heads;
    return heads && (heads->first_tokens + heads->recent_tokens >= context_ ||
                     std::ranges::none_of(plan_.caches, [&](const CachePlan& cache) {
                       return cache.grows() && heads->most_frozen_of(cache.heads) > 0;
                     }));
  }

  // A setting that the model does not allow, or that skips nothing in it, is left out.
  template <typename Setting, typename Make>
  void add(const char* method, Part part, const std::vector<Setting>& settings, Make make) {
    Ladder ladder{method, part};
    for (const Setting& setting : settings) {
      Candidate candidate = make(setting);
      if (reads_all_keys(candidate.policy)) continue;
      try {
        candidate.policy = fit_policy(candidate.policy, plan_, method);
      } catch (const Error&) {
        continue;
      }
      if (candidate.policy.skips()) ladder.rungs.push_back(std::move(candidate));
    }
    if (!ladder.rungs.empty()) ladders.push_back(std::move(ladder));
  }

  const Plan& plan_;
  const Observation& seen_;
  int context_;
};

}  // namespace

std::vector<Ladder> ladders_for(const Plan& plan, const Observation& seen, int context,
                                const std::string& predictor, const PolicyFile* start) {
  LadderMaker maker(plan, seen, context);
  if (start == nullptr || start->policy.selection) maker.add_selections();
  if (start == nullptr || start->policy.heads) maker.add_heads();
  if (start == nullptr || start->policy.depth) maker.add_depths();
  if (start != nullptr) maker.add_start(*start);
  if (start == nullptr || start->policy.ffn) maker.add_ffns(predictor);
  return maker.ladders;
}

Policy combined(Policy policy, const Policy& part) {
  if (part.depth) policy.depth = part.depth;
  if (part.heads) policy.heads = part.heads;
  if (part.selection) policy.selection = part.selection;
  if (part.ffn) policy.ffn = part.ffn;
  if (part.depth || part.watches_warmup()) policy.warmup_tokens = part.warmup_tokens;
  policy.bucket_size = std::max(policy.bucket_size, part.bucket_size);
  policy.min_confidence = std::max(policy.min_confidence, part.min_confidence);
  return policy;
}

}  // namespace hysparse::calibration
