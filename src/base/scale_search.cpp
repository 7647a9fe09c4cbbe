#include "base/scale_search.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/dtype.h"

namespace hysparse {
namespace {

// A compiler will not reorder a sum of floats to vectorise it.
using Four = float __attribute__((vector_size(4 * sizeof(float))));

struct Fit {
  float scale = 0;
  float gain = 0;  // by which the squared error is less than the values' own squares
};

// Rounds the values to steps within [lowest, highest], and finds the scale that suits the result best.
Fit fit_levels(std::span<const float> values, float step, float lowest, float highest) {
  constexpr float kRounder = 0x1.8p23F;
  Four products{};
  Four squares{};
  const float inverse = 1 / step;
  for (size_t first = 0; first < values.size(); first += 4) {
    Four four;
    std::memcpy(&four, &values[first], sizeof(four));
    Four levels = four * inverse + kRounder - kRounder;
    levels = levels > lowest ? levels : lowest;
    levels = levels < highest ? levels : highest;
    products += levels * four;
    squares += levels * levels;
  }
  const float product = products[0] + products[1] + products[2] + products[3];
  const float scale = product / std::max(squares[0] + squares[1] + squares[2] + squares[3], 1.0F);
  return {scale, scale * product};
}

}  // namespace

LevelGrid search_grid(std::span<const float> values, int bits) {
  float least = 0;
  float most = 0;
  for (const float value : values) {
    least = std::min(least, value);
    most = std::max(most, value);
  }
  if (!std::isnormal((most - least) * 0x1p-20F)) return {};
  const auto top = static_cast<float>((1 << bits) - 1);
  Fit best{(most - least) / top};
  float best_zero = std::rint(-least / best.scale);
  // Finer steps cut off the extremes, and suit the rest better. Each also shifts the levels against the
  // values.
  for (const float extra : {-0.6F, -0.3F, 0.0F, 0.3F, 0.6F, 0.9F, 1.2F, 1.6F, 2.0F, 2.6F}) {
    const float step = (most - least) / (top + extra);
    const float zero = std::clamp(std::rint(top / 2 - (most + least) / 2 / step), 0.0F, top);
    if (const Fit fit = fit_levels(values, step, -zero, top - zero); fit.gain > best.gain) {
      best = fit;
      best_zero = zero;
    }
  }
  return {round_to(DType::bf16, best.scale), best_zero - (top + 1) / 2};
}

}  // namespace hysparse
