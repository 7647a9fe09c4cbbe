#pragma once

#include <vector>

#include "model/sublayers/sublayers.h"

namespace hysparse {

// A layer's first sublayer. Its input may also feed later layers' caches.
class Mixer : public Sublayer {
 public:
  explicit Mixer(const Loading& at);

  int64_t scratch_bytes(DType type) const final;
  void run(Pass& pass) const final;

 protected:
  virtual int64_t own_scratch_bytes(DType type) const = 0;
  // `input` has the rows of the layer's first stage. Those of its last need an `output`, if there are any.
  virtual void mix(Pass& pass, const Rows& input) const = 0;
  Rows output(Pass& pass) const { return pass.update(junction_); }

 private:
  Junction junction_;
  std::vector<int> bridged_;  // the caches
  int64_t bridge_columns_ = 0;
};

// Adds a cache's products to `products`, and returns the operation that then stores them.
RotateStore prepare_store(Pass& pass, int cache, std::vector<Product>& products);

}  // namespace hysparse
