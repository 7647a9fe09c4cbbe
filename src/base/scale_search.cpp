#include "base/scale_search.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/codes.h"

namespace hysparse {
namespace {

// A compiler will not reorder a sum of floats to vectorise it.
using Four = float __attribute__((vector_size(4 * sizeof(float))));

float sum_of(Four four) { return four[0] + four[1] + four[2] + four[3]; }

// A level q stands for q * scale + offset.
struct Grid {
  float scale = 0;
  float offset = 0;
  float gain = -1;  // by which the error is less than that of a constant
};

// One subgroup. Errors count for more in large weights, which matter most to a model.
class Subgroup {
 public:
  Subgroup(std::span<const float> values, MatrixFormat format)
      : fours_(static_cast<int>(values.size() / 4)), added_(format.offsets == Offsets::added) {
    const auto centre = static_cast<float>(centre_of(format.type));
    lowest_ = added_ ? 0 : -centre;
    highest_ = lowest_ + 2 * centre - 1;
    const auto [least, most] = std::ranges::minmax(values);
    least_ = least;
    most_ = most;
    std::memcpy(values_.data(), values.data(), values.size_bytes());
    Four squares{};
    for (int i = 0; i < fours_; ++i) squares += values_[i] * values_[i];
    const float typical = std::sqrt(sum_of(squares) / static_cast<float>(values.size()));
    Four total{};
    Four weighted{};
    for (int i = 0; i < fours_; ++i) {
      weights_[i] = 1 + (values_[i] < 0 ? -values_[i] : values_[i]) / typical;
      total += weights_[i];
      weighted += weights_[i] * values_[i];
    }
    total_ = sum_of(total);
    mean_ = added_ ? sum_of(weighted) / total_ : 0;
  }

  Grid search() const {
    const float extreme = most_ > -least_ ? most_ : least_;
    const float range = added_ ? most_ - least_ : extreme;
    if (!std::isnormal(range * 0x1p-20F)) return {0, added_ ? least_ : 0};
    Grid best;
    const auto offer = [&](const Grid& grid) { best = grid.gain > best.gain ? grid : best; };
    // Finer steps cut off the extremes, and suit the rest better. Each also shifts the levels against the
    // values.
    for (const float extra : {-0.8F, -0.6F, -0.4F, -0.2F, 0.0F, 0.2F, 0.4F, 0.6F, 0.8F, 1.1F}) {
      if (added_) {
        const float step = range / (highest_ + extra);
        offer(refit(step, (most_ + least_ - step * highest_) / 2 + (extra < 0 ? extra * step / 2 : 0)));
      } else {
        offer(refit(extreme / (lowest_ - extra), 0));
      }
    }
    offer(refit(best.scale, best.offset));
    return best;
  }

 private:
  // Rounds the values to a grid, and finds by least squares the grid that suits those levels best.
  Grid refit(float scale, float offset) const {
    constexpr float kRounder = 0x1.8p23F;
    Four sums{};
    Four squares{};
    Four products{};
    const float inverse = 1 / scale;
    for (int i = 0; i < fours_; ++i) {
      Four levels = (values_[i] - offset) * inverse + kRounder - kRounder;
      levels = levels > lowest_ ? levels : lowest_;
      levels = levels < highest_ ? levels : highest_;
      const Four weighted = weights_[i] * levels;
      sums += weighted;
      squares += weighted * levels;
      products += weighted * (values_[i] - mean_);
    }
    const float level = added_ ? sum_of(sums) / total_ : 0;
    const float fitted = sum_of(products) / (sum_of(squares) - level * level * total_);
    return {fitted, mean_ - fitted * level, fitted * sum_of(products)};
  }

  std::array<Four, kCodeBlock / 4> values_;
  std::array<Four, kCodeBlock / 4> weights_;
  int fours_;
  bool added_;
  float lowest_ = 0;  // of the levels
  float highest_ = 0;
  float least_ = 0;  // of the values
  float most_ = 0;
  float total_ = 0;  // of the weights
  float mean_ = 0;
};

// Stores one member of the grids as bytes times the factor that it returns, and leaves it so rounded.
float share_factor(std::span<Grid> grids, float Grid::*member, int8_t* bytes) {
  float largest = 0;
  for (const Grid& grid : grids) largest = std::max(largest, std::fabs(grid.*member));
  const float factor = round_to(DType::bf16, largest / 126);
  for (Grid& grid : grids) {
    *bytes = static_cast<int8_t>(std::isnormal(factor) ? std::rint(grid.*member / factor) : 0);
    grid.*member = factor * static_cast<float>(*bytes++);
  }
  return factor;
}

}  // namespace

void search_factors(Matrix& matrix, int64_t row, std::span<float> values) {
  const MatrixFormat format = matrix.format;
  const bool added = format.offsets == Offsets::added;
  std::vector<Grid> grids(format.group / format.subgroup);
  for (int64_t group = row * matrix.groups(); !values.empty(); ++group) {
    const auto part = [&](size_t index) { return values.subspan(index * format.subgroup, format.subgroup); };
    for (size_t i = 0; i < grids.size(); ++i) grids[i] = Subgroup(part(i), format).search();
    matrix.scales[group] = share_factor(grids, &Grid::scale, &matrix.subscales[group * grids.size()]);
    if (added)
      matrix.offsets[group] = share_factor(grids, &Grid::offset, &matrix.suboffsets[group * grids.size()]);
    const auto centre = static_cast<float>(added ? centre_of(format.type) : 0);
    for (size_t i = 0; i < grids.size(); ++i) {
      const float inverse = grids[i].scale != 0 ? 1 / grids[i].scale : 0;
      for (float& value : part(i)) value = (value - grids[i].offset) * inverse - centre;
    }
    values = values.subspan(format.group);
  }
}

}  // namespace hysparse
