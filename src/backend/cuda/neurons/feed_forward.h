#pragma once

#include "backend/cuda/products/products.h"

namespace hysparse::cuda {

// The dense FFN of `op`, whose weights are arranged by neuron.
void feed_forward_by_neuron(Context& context, Products& products, const FeedForward& op);

}  // namespace hysparse::cuda
