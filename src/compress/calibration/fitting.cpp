#include "compress/calibration/fitting.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <numeric>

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

std::vector<int> match_heads(const LayerObservation& anchor, const LayerObservation& follower) {
  std::vector<int> heads;
  std::vector<int32_t> common;
  for (const auto& own : follower.best_slots) {
    std::vector<size_t> overlaps;
    for (const auto& theirs : anchor.best_slots) {
      common.clear();
      for (size_t row = 0; row < own.size(); ++row)
        std::ranges::set_intersection(own[row], theirs[row], std::back_inserter(common));
      overlaps.push_back(common.size());
    }
    heads.push_back(static_cast<int>(std::ranges::max_element(overlaps) - overlaps.begin()));
  }
  return heads;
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
    for (int head = 0; head < std::ssize(layer.best_slots); ++head)
      ranked.emplace_back(layer.reach_of(head), index, head);
  }
  std::ranges::sort(ranked);
  ranked.resize(std::lround(share * static_cast<double>(ranked.size())));
  HeadsByLayer frozen;
  for (const auto& [error, layer, head] : ranked) frozen[layer].push_back(head);
  for (auto& [layer, heads] : frozen) std::ranges::sort(heads);
  return frozen;
}

HeadsByLayer most_local_layers(const Observation& seen, double share) {
  std::vector<int> layers = selecting_layers(seen);
  std::ranges::stable_sort(layers, {}, [&](int index) {
    double reach = 0;
    for (size_t head = 0; head < seen.layers[index].best_slots.size(); ++head)
      reach += seen.layers[index].reach_of(head);
    return reach;
  });
  layers.resize(std::lround(share * static_cast<double>(layers.size())));
  HeadsByLayer frozen;
  for (const int layer : layers) {
    frozen[layer].resize(seen.layers[layer].best_slots.size());
    std::iota(frozen[layer].begin(), frozen[layer].end(), 0);
  }
  return frozen;
}

std::vector<int> selecting_layers(const Observation& seen) {
  std::vector<int> layers;
  for (int layer = 0; layer < std::ssize(seen.layers); ++layer) {
    if (!seen.layers[layer].best_slots.empty()) layers.push_back(layer);
  }
  return layers;
}

HeadsByLayer map_heads(const Observation& seen, const std::vector<int>& anchors) {
  HeadsByLayer heads;
  for (const int layer : selecting_layers(seen)) {
    const auto later = std::ranges::upper_bound(anchors, layer);
    if (later != anchors.begin() && *std::prev(later) != layer)
      heads[layer] = match_heads(seen.layers[*std::prev(later)], seen.layers[layer]);
  }
  return heads;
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
