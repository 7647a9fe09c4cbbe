#pragma once

#include "backend/operations.h"

namespace hysparse {

class Pass;

// The one way into the forward pass, for skipping, speculation, calibration and pruning. `pass.layer` says
// where an operation belongs, and `pass.weights.name_of` names its tensors.
class Hooks {
 public:
  virtual ~Hooks() = default;

  // Whether it only changes arguments, and in the same way for steps of one shape.
  virtual bool replayable() const { return false; }

  // Memory in which to leave this many rows of the layer's input, normalised but before the norm's weight.
  virtual Rows keep_input(const Pass& /*pass*/, int /*rows*/) { return {}; }
  // The most rows that one FFN operation should take.
  virtual int most_ffn_rows(int rows) const { return rows; }

  virtual void before(Pass& /*pass*/, Attend& /*op*/) {}
  virtual void before(Pass& /*pass*/, AttendSelect& /*op*/) {}
  virtual void before(Pass& /*pass*/, Route& /*op*/) {}
  virtual void before(Pass& /*pass*/, FeedForward& /*op*/, int /*first_row*/) {}

  // True if it has done the operation, in a way of its own.
  virtual bool instead(Pass& /*pass*/, const Attend& /*op*/) { return false; }

  virtual void after(Pass& /*pass*/, const Linear& /*op*/) {}
  virtual void after(Pass& /*pass*/, const Attend& /*op*/) {}
  virtual void after(Pass& /*pass*/, const FeedForward& /*op*/) {}
  virtual void after(Pass& /*pass*/, const MeasureUpdate& /*op*/) {}

  // It may let rows leave, by changing the step.
  virtual void after_layer(Pass& /*pass*/) {}
  virtual void after_layers(Pass& /*pass*/) {}
};

}  // namespace hysparse
