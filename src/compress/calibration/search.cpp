#include "compress/calibration/search.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/fail.h"
#include "compress/calibration/anchors.h"

namespace hysparse::calibration {
namespace {

constexpr int kMostChecks = 6;
constexpr double kLeastSpeedup = 1.03;

bool is_faster(const Trial& trial) { return trial.speedup >= std::max(kLeastSpeedup, 1 + 2 * trial.noise); }

}  // namespace

Search::Combination Search::Combination::with(const Combination& next) const {
  Combination both{settings, loss + next.loss, lost_retrieval + next.lost_retrieval,
                   first_token * next.first_token, later_tokens * next.later_tokens};
  const auto& [next_sweep, next_level] = both.settings.emplace_back(next.settings.front());
  for (const auto& [sweep, level] : settings) {
    // Selection takes the place of windows for generated tokens, and windows that of tiles in their layers.
    if (sweep->part == Part::selection && next_sweep->part == Part::windows) both.later_tokens = later_tokens;
    if (sweep->part == Part::windows && next_sweep->part == Part::prefill)
      both.first_token = first_token - (1 - next.first_token) * (1 - level->windowed_layers);
  }
  return both;
}

void Search::expect(const std::vector<Sweep>& sweeps, int anchor_layers) {
  left_ = {std::max(0, anchor_layers - 1), 0, 2 + kMostChecks};
  for (const Sweep& sweep : sweeps)
    left_.at(kind_of(sweep.levels.front().policy)) += static_cast<int>(sweep.levels.size());
  total_ = std::reduce(left_.begin(), left_.end());
}

void Search::report(Trial& trial, Kind kind) {
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> taken = now - std::exchange(reported_, now);
  if (std::exchange(measured_, journal_.measured()) != journal_.measured())
    seconds_.at(kind).add(taken.count());
  left_.at(kind) = std::max(0, left_.at(kind) - 1);
  for (int each = 0; each < kKinds; ++each)
    trial.seconds_left += left_.at(each) * seconds_.at(seconds_.at(each).count > 0 ? each : kind).value();
  if (progress_) progress_(trial, total_ - std::reduce(left_.begin(), left_.end()), total_);
}

std::vector<int> Search::rank_anchors(const SelectionPolicy& probe) {
  const auto quality_with = [&](const std::vector<int>& anchors) {
    Policy policy{.selection = probe};
    policy.selection->anchors = anchors;
    return meter_.quality(policy, Set::fitting);
  };
  return calibration::rank_anchors(
      probe.anchors, [&](const std::vector<int>& anchors) { return quality_with(anchors).distance; },
      [&](const std::vector<int>& anchors) {
        const Quality quality = quality_with(anchors);
        Trial trial{.method = "choosing anchors",
                    .setting = concat(anchors.size(), " left"),
                    .perplexity = quality.perplexity,
                    .loss = quality.perplexity / meter_.quality({}, Set::fitting).perplexity - 1,
                    .retrieval = quality.retrieval};
        report(trial, kAnchor);
      });
}

double Search::speedup_of(double first_token, double later_tokens) const {
  const double reply = options_.reply_tokens * baseline_.token_seconds;
  return (baseline_.first_token_seconds + reply) /
         (baseline_.first_token_seconds * first_token + reply * later_tokens);
}

Trial& Search::measure(const std::string& method, const Candidate& candidate, Set set) {
  const Policy& policy = candidate.policy;
  const Timing first = meter_.first_token(policy, set);
  const Timing later = meter_.later_tokens(policy, set);
  const Quality quality = meter_.quality(policy, set);
  if (!policy.skips())
    baseline_ = {.perplexity = quality.perplexity,
                 .retrieval = quality.retrieval,
                 .first_token_seconds = first.full_seconds,
                 .token_seconds = later.full_seconds};
  const double speedup = speedup_of(first.ratio, later.ratio);
  // The times are ratios to full compute, so that trials of quiet and busy moments compare.
  Trial trial{
      .method = method,
      .setting = candidate.setting,
      .held_out = set == Set::checking,
      .perplexity = quality.perplexity,
      .loss = quality.perplexity / baseline_.perplexity - 1,
      .retrieval = quality.retrieval,
      .first_token_seconds = first.ratio * baseline_.first_token_seconds,
      .token_seconds = later.ratio * baseline_.token_seconds,
      .speedup = speedup,
      .noise = speedup / speedup_of(first.ratio * (1 + first.noise), later.ratio * (1 + later.noise)) - 1};
  report(trial, policy.skips() ? kind_of(policy) : kReadsPrompts);
  return trials.emplace_back(trial);
}

bool Search::within(double loss, double lost_retrieval, double budgets) const {
  return loss <= budgets * options_.max_loss && lost_retrieval <= budgets * options_.max_retrieval_loss;
}

// Every sum, within the budget, of settings that saved time. A gain in quality is taken for noise.
std::vector<Search::Combination> Search::run_sweeps(const std::vector<Sweep>& sweeps) {
  std::map<Part, std::vector<Combination>> parts;
  measure("full compute", {}, Set::trying);
  for (const Sweep& sweep : sweeps) {
    int& left = left_.at(kind_of(sweep.levels.front().policy));
    const int left_after = std::max(0, left - static_cast<int>(sweep.levels.size()));
    for (const Candidate& level : sweep.levels) {
      // A trial that fell back would show full compute's quality as the method's.
      Candidate unguarded = level;
      unguarded.policy.min_confidence = 0;
      const Trial& trial = measure(sweep.method, unguarded, Set::trying);
      const Combination alone{{{&sweep, &level}},
                              std::max(0.0, trial.loss),
                              std::max(0.0, baseline_.retrieval - trial.retrieval),
                              trial.first_token_seconds / baseline_.first_token_seconds,
                              trial.token_seconds / baseline_.token_seconds};
      if (alone.first_token * kLeastSpeedup <= 1 || is_faster(trial)) parts[sweep.part].push_back(alone);
      if (!within(alone.loss, alone.lost_retrieval, 2)) break;
    }
    left = left_after;
  }
  std::vector<Combination> all(1);
  for (const auto& [part, settings] : parts) {
    for (const Combination& so_far : std::vector(all)) {
      for (const Combination& next : settings) {
        Combination both = so_far.with(next);
        if (within(both.loss, both.lost_retrieval, 1)) all.push_back(std::move(both));
      }
    }
  }
  return all;
}

Policy Search::run(const std::vector<Sweep>& sweeps, const std::optional<CalibratedRange>& range) {
  std::vector<Combination> combinations = run_sweeps(sweeps);
  const auto promise = [&](const Combination& each) {
    return speedup_of(each.first_token, each.later_tokens);
  };
  std::erase_if(combinations, [&](const Combination& each) { return promise(each) < kLeastSpeedup; });
  if (combinations.empty()) return {};
  const double best_gain = promise(std::ranges::max(combinations, {}, promise)) - 1;
  measure("full compute", {}, Set::checking);
  // Each failure lowers the aim, and the mildest combination that promises that much is checked next.
  for (int check = 0; check < kMostChecks && !combinations.empty(); ++check) {
    const double aim = best_gain * (kMostChecks - check) / kMostChecks;
    const auto next = std::ranges::min_element(combinations, {}, [&](const Combination& each) {
      const double gain = promise(each) - 1;
      return std::tuple(std::max(0.0, aim - gain), each.loss + each.lost_retrieval, each.settings.size(),
                        gain);
    });
    const Combination best = *next;
    combinations.erase(next);
    Candidate candidate;
    for (const auto& [sweep, level] : best.settings) {
      candidate.setting += concat(candidate.setting.empty() ? "" : "; ", sweep->method, ": ", level->setting);
      candidate.policy = combined(candidate.policy, level->policy);
    }
    // The range is that of dense attention's entropy.
    if (!candidate.policy.prefill) candidate.policy.range = range;
    Trial& trial = measure("combination", candidate, Set::checking);
    trial.chosen = within(trial.loss, baseline_.retrieval - trial.retrieval, 1) && is_faster(trial);
    if (trial.chosen) return candidate.policy;
  }
  return {};
}

}  // namespace hysparse::calibration
