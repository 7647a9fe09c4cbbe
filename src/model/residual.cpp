#include "model/residual.h"

#include <algorithm>

namespace hysparse {

Rows Residual::read(const Junction& junction, int rows, const Rows& unit) {
  const Rows output = work_.normed(rows, plan_.hidden);
  const Update update = take_update();
  if (plan_.residual_blocks) {
    const bool opens = update_block_ == open_blocks_;
    if (opens) ++open_blocks_;
    backend_.mix_blocks({.blocks = streams(rows),
                         .count = open_blocks_,
                         .update = update.rows.slice(0, rows),
                         .target = update_block_,
                         .opens = opens,
                         .query = junction.block_query,
                         .epsilon = plan_.norm_epsilon,
                         .output = output});
    return output;
  }
  const auto mix = [&](int first, int count, const Update& added) {
    if (count == 0) return;
    backend_.mix_norm({.streams = streams(rows).slice(first, count),
                       .stream_count = plan_.streams,
                       .update = added.rows ? added.rows.slice(0, count) : Rows(),
                       .update_norm = added.norm,
                       .shares = plan_.streams > 1 ? static_cast<float*>(work_.shares.data) : nullptr,
                       .mix_weight = junction.mix,
                       .mix_bias = junction.mix_bias,
                       .norm_weight = junction.input_norm,
                       .epsilon = plan_.norm_epsilon,
                       .output = output.slice(first, count),
                       .unit = unit ? unit.slice(first, count) : Rows()});
  };
  // Either all rows have an update or none has, unless some have left.
  const int updated = std::min(rows, update.rows.rows);
  mix(0, updated, update);
  mix(updated, rows - updated, {});
  return output;
}

void Residual::read_again(const Junction& junction, const Rows& unit, const Rows& output) {
  if (!plan_.residual_blocks) return backend_.scale_columns({unit, junction.input_norm, output});
  backend_.mix_blocks({.blocks = streams(output.rows),
                       .count = open_blocks_,
                       .query = junction.block_query,
                       .epsilon = plan_.norm_epsilon,
                       .output = output});
}

Rows Residual::write(int rows, const float* norm, int block) {
  update_ = {work_.update(rows, plan_.hidden), norm};
  update_block_ = block;
  return update_.rows;
}

}  // namespace hysparse
