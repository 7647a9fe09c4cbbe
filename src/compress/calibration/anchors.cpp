#include "compress/calibration/anchors.h"

#include <cmath>
#include <queue>
#include <tuple>

namespace hysparse::calibration {

std::vector<int> rank_anchors(std::vector<int> layers, const CostOfAnchors& cost,
                              const std::function<void(const std::vector<int>&)>& dropped) {
  // An anchor is seldom missed less once others are gone, so only the best so far is measured again. Each has
  // the rise in cost without it, and the number of anchors when that was measured.
  using Candidate = std::tuple<double, size_t, int>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  for (size_t i = 1; i < layers.size(); ++i)
    candidates.emplace(-HUGE_VAL, 0, layers[i]);  // the first must stay
  std::vector<int> ranked = layers;
  for (double current = candidates.empty() ? 0 : cost(layers); !candidates.empty();) {
    const auto [rise, measured_with, layer] = candidates.top();
    candidates.pop();
    std::vector<int> others = layers;
    std::erase(others, layer);
    if (measured_with != layers.size()) {
      candidates.emplace(cost(others) - current, layers.size(), layer);
      continue;
    }
    current += rise;
    layers = others;
    ranked[layers.size()] = layer;
    dropped(layers);
  }
  return ranked;
}

}  // namespace hysparse::calibration
