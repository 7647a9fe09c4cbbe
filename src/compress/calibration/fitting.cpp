#include "compress/calibration/fitting.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <set>

#include "model/skip_record.h"

namespace hysparse::calibration {
namespace {

// Three digits are plenty, and keep the file readable.
float rounded(double value) {
  if (value == 0) return 0;
  const double unit = std::pow(10, std::floor(std::log10(std::fabs(value))) - 2);
  return static_cast<float>(std::round(value / unit) * unit);
}

// Least squares on the logarithms, with a little ridge.
GainEstimate fit_gain(std::span<const DepthSample> samples) {
  std::vector<std::array<double, 3>> points;
  std::array<Mean, 3> means;
  for (const auto& [progress, gain] : samples) {
    auto& point = points.emplace_back(std::array<double, 3>{progress.entropy, progress.change, gain});
    for (size_t i = 0; i < point.size(); ++i) means[i].add(point[i] = std::log(std::max(point[i], 1e-4)));
  }
  const auto covariance = [&](size_t i, size_t j) {
    Mean mean;
    for (const auto& point : points) mean.add((point[i] - means[i].value()) * (point[j] - means[j].value()));
    return mean.value() + (i == j ? 1e-3 : 0);
  };
  const double determinant = covariance(0, 0) * covariance(1, 1) - std::pow(covariance(0, 1), 2);
  const auto power = [&](size_t own, size_t other) {
    const double slope =
        covariance(own, 2) * covariance(other, other) - covariance(other, 2) * covariance(0, 1);
    return rounded(std::clamp(slope / determinant, -4.0, 4.0));
  };
  const double log_scale = means[2].value() - power(0, 1) * means[0].value() - power(1, 0) * means[1].value();
  return {rounded(std::min(std::exp(log_scale), 1e8)), power(0, 1), power(1, 0)};
}

double mean_gain(const Observation& seen, int depth, bool only_hard) {
  Mean gain;
  for (size_t token = 0; token < seen.hard.size(); ++token) {
    if (seen.hard[token] || !only_hard) gain.add(seen.depths.at(depth)[token].gain);
  }
  return gain.value();
}

struct HeadMatch {
  std::vector<int> heads;
  double overlap = 0;
};

HeadMatch match_heads(const LayerObservation& anchor, const LayerObservation& follower) {
  HeadMatch match;
  std::vector<int32_t> common;
  for (const auto& own : follower.best_slots) {
    std::vector<size_t> overlaps;
    for (const auto& theirs : anchor.best_slots) {
      common.clear();
      for (size_t row = 0; row < own.size(); ++row)
        std::ranges::set_intersection(own[row], theirs[row], std::back_inserter(common));
      overlaps.push_back(common.size());
    }
    const auto best = std::ranges::max_element(overlaps);
    // A head that reads little besides the ends is served by any selection.
    match.overlap += static_cast<double>(*best) * follower.reach_of(match.heads.size());
    match.heads.push_back(static_cast<int>(best - overlaps.begin()));
  }
  return match;
}

}  // namespace

DepthPolicy fit_depth(const Observation& seen) {
  const auto layers = static_cast<int>(seen.layers.size());
  const int step = seen.exit_interval;
  DepthPolicy depth{
      .min_layers = round_up(seen.range_layer + 1, step), .max_layers = layers, .check_every = step};
  // Hard tokens must be as far along as the others are at the usual least depth.
  if (std::ranges::count(seen.hard, true) > 0 && depth.min_layers < layers) {
    const double usual = mean_gain(seen, depth.min_layers, false);
    do {
      depth.min_layers = std::min(layers, depth.min_layers + step);
    } while (depth.min_layers < layers && mean_gain(seen, depth.min_layers, true) > usual);
  }
  for (const auto& [done, samples] : seen.depths) {
    if (done >= depth.min_layers) depth.estimates[done] = fit_gain(samples);
  }
  return depth;
}

Exits simulate_exits(const Observation& seen, const DepthPolicy& depth) {
  Mean layers;
  Mean left_gain;
  for (size_t token = 0; token < seen.hard.size(); ++token) {
    int done = depth.max_layers;
    for (const auto& [checked, estimate] : depth.estimates) {
      const Progress& progress = seen.depths.at(checked)[token].progress;
      const float gain = estimate(progress.entropy, progress.change);
      if (checked >= done || gain >= depth.least_gain) continue;
      done = checked;
      left_gain.add(gain);
    }
    layers.add(done);
  }
  return {layers.value(), rounded(std::exp(-left_gain.value()))};
}

float gain_for(const Observation& seen, DepthPolicy depth, double layers) {
  std::array<float, 2> bounds{1e-6F, 1e4F};
  for (int round = 0; round < 20; ++round) {
    depth.least_gain = std::sqrt(bounds[0] * bounds[1]);
    bounds.at(simulate_exits(seen, depth).layers > layers ? 0 : 1) = depth.least_gain;
  }
  return rounded(bounds[1]);
}

HeadsByLayer most_local_heads(const Observation& seen, double share) {
  std::vector<std::tuple<double, int, int>> ranked;
  for (int index = 0; index < std::ssize(seen.layers); ++index) {
    const LayerObservation& layer = seen.layers[index];
    for (int head = 0; head < std::ssize(layer.freezing_errors); ++head)
      ranked.emplace_back(layer.reach_of(head), index, head);
  }
  std::ranges::sort(ranked);
  ranked.resize(std::lround(share * static_cast<double>(ranked.size())));
  HeadsByLayer frozen;
  for (const auto& [error, layer, head] : ranked) frozen[layer].push_back(head);
  for (auto& [layer, heads] : frozen) std::ranges::sort(heads);
  return frozen;
}

SelectionPolicy fit_selection(const Observation& seen, int anchor_count) {
  std::vector<int> layers;  // with full attention
  std::map<std::pair<int, int>, HeadMatch> matches;
  for (int layer = 0; layer < std::ssize(seen.layers); ++layer) {
    if (seen.layers[layer].best_slots.empty()) continue;
    layers.push_back(layer);
    for (const int anchor : layers)
      matches[{anchor, layer}] = match_heads(seen.layers[anchor], seen.layers[layer]);
  }
  if (layers.empty()) return {};
  std::set<int> anchors{layers.front()};
  const auto match_of = [&](const std::set<int>& chosen, int layer) -> const HeadMatch& {
    return matches.at({*std::prev(chosen.upper_bound(layer)), layer});
  };
  const auto overlap_with = [&](int added) {
    std::set<int> chosen = anchors;
    double overlap = 0;
    if (!chosen.insert(added).second) return -1.0;
    for (const int layer : layers) overlap += match_of(chosen, layer).overlap;
    return overlap;
  };
  for (int count = 1; count < anchor_count; ++count)
    anchors.insert(std::ranges::max(layers, {}, overlap_with));
  SelectionPolicy selection{.anchors = {anchors.begin(), anchors.end()}};
  for (const int layer : layers) {
    if (!anchors.contains(layer)) selection.heads[layer] = match_of(anchors, layer).heads;
  }
  return selection;
}

CalibratedRange fit_range(const Observation& seen) {
  const auto widened = [&](float Progress::*measure) {
    constexpr float kMargin = 1.3F;
    const auto [least, most] = std::ranges::minmax(seen.prompt_means, {}, measure);
    return Interval{rounded(least.*measure / kMargin), rounded(most.*measure * kMargin)};
  };
  return {seen.range_layer, widened(&Progress::entropy), widened(&Progress::change)};
}

}  // namespace hysparse::calibration
