#include "compress/calibration/timing.h"

#include <algorithm>
#include <cmath>

#include "hysparse/calibrate.h"

namespace hysparse::calibration {
namespace {

double middle_of(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

}  // namespace

Timing time_pairs(int least, int most, const std::function<Pair()>& next) {
  Timing timing{.full_seconds = HUGE_VAL};
  std::vector<double> ratios;
  while (std::ssize(ratios) < least || (std::ssize(ratios) < most && timing.noise > kMostTimingNoise / 2)) {
    const Pair pair = next();
    ratios.push_back(pair.own_seconds / pair.full_seconds);
    timing.full_seconds = std::min(timing.full_seconds, pair.full_seconds);
    timing.ratio = middle_of(ratios);
    std::vector<double> distances = ratios;
    for (double& each : distances) each = std::fabs(each / timing.ratio - 1);
    timing.noise = middle_of(distances);
  }
  return timing;
}

}  // namespace hysparse::calibration
