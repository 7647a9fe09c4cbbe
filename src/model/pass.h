#pragma once

#include <span>

#include "cache/storage.h"
#include "model/hooks.h"
#include "model/residual.h"
#include "model/step.h"

namespace hysparse {

// One step on its way through the model: what sublayers and hooks work with.
class Pass {
 public:
  Backend& backend;
  const Plan& plan;
  const ModelWeights& weights;
  const Workspace& work;
  const CacheStorage& storage;
  Step& step;
  std::span<Hooks* const> hooks;

  Residual residual{backend, plan, work};
  int layer = 0;            // the number of layers, once they are done
  SelectionView selection;  // the latest
  Scratch scratch;          // of the sublayer that is running

  const Stages<int>& rows() const { return step.rows[layer]; }
  // Null for kNoRotation.
  Rows angles(int rotation, int rows) const;
  void find_angles();

  // The layer's input, or the head's. `unit` gets the place where it also lies before the norm's weight, if
  // that is `wanted` or a hook keeps it.
  Rows read_input(const Junction& junction, int rows, bool wanted, Rows& unit);
  // Where a sublayer leaves its output.
  Rows update(const Junction& junction) {
    return residual.write(rows().query, junction.output_norm, plan.layers[layer].block);
  }

  void linear(const Rows& input, std::span<const Product> products);
  void linear(const Rows& input, const Product& product) { linear(input, {&product, 1}); }

  template <typename Op, typename... More>
  void before(Op& op, More... more) {
    for (Hooks* each : hooks) each->before(*this, op, more...);
  }
  template <typename Op>
  void after(const Op& op) {
    for (Hooks* each : hooks) each->after(*this, op);
  }
};

// From a step's tokens to its state and, in the workspace, its results. Ids from `token_count` on are never
// drawn.
void run_forward(Pass& pass, int token_count);

}  // namespace hysparse
