#pragma once

#include <utility>

#include "model/weights.h"
#include "model/workspace.h"

namespace hysparse {

// The streams that sublayers read and add to. An update is added by the next read, in the same operation.
class Residual {
 public:
  struct Update {
    Rows rows;
    const float* norm = nullptr;
  };

  Residual(Backend& backend, const Plan& plan, const Workspace& work)
      : backend_(backend), plan_(plan), work_(work) {}

  Rows streams(int rows) const { return work_.streams(rows, plan_.streams * plan_.hidden); }

  // A sublayer's input. `unit` gets it too, before the norm's weight.
  Rows read(const Junction& junction, int rows, const Rows& unit = {});
  // Another mix of what the last `read` saw, whose `unit` this is.
  void read_again(const Junction& junction, const Rows& unit, const Rows& output);
  // Where a sublayer leaves its output, which gets `norm`, if any, and is added to this block.
  Rows write(int rows, const float* norm, int block);
  // For a caller that adds the update itself.
  Update take_update() { return std::exchange(update_, {}); }

 private:
  Backend& backend_;
  const Plan& plan_;
  const Workspace& work_;
  Update update_;  // not yet in the streams
  int update_block_ = 0;
  int open_blocks_ = 0;
};

}  // namespace hysparse
