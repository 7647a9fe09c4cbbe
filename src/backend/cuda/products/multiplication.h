// One product of activations and weights, and the kernels that can do it.
#pragma once

#include <functional>
#include <span>

#include "backend/cuda/products/weight.h"

namespace hysparse::cuda {

// Consecutive rows of the output that one expert computes.
struct Batch {
  int32_t expert = 0;
  int32_t first = 0;
  int32_t rows = 0;
};

// The rows of an expert product, sorted by expert. It all lives on the device.
struct Grouping {
  const Batch* batches = nullptr;
  const int32_t* count = nullptr;
  int count_bound = 0;
  int32_t* claimed = nullptr;           // zero at first; with this, blocks of threads deal out the work
  const int32_t* input_rows = nullptr;  // for each row of the output; null if they are the same
};

struct Multiplication {
  WeightView weight;
  Rows input;
  Rows output;  // its rows are the ones computed; a gated weight gives half as many columns as it has rows
  const float* bias = nullptr;               // for each row of each matrix, as products see them
  Activation activation = Activation::silu;  // of a gated weight; relu_squared applies to any
  Grouping grouping;
  const float* input_scales = nullptr;  // of each row, if the input is in FP8
};

constexpr int kThinRows = 16;

// Up to kThinRows rows of each, with packed weights, at the speed of memory. They share a launch.
void multiply_thin(Context& context, std::span<const Multiplication> products);

// A feed-forward with experts in two launches. The hidden values are [rows, dense width] and
// [rows * chosen, expert width].
bool suits_thin_experts(const Context& context, const FeedForward& op);
void feed_forward_thin(Context& context, const FeedForward& op, Rows dense_hidden, Rows expert_hidden);

// The most rows that a Batch may have.
int batch_rows(const Context& context);

// Any rows, with packed weights.
void multiply_tiled(Context& context, const Multiplication& product);

// The same work, with each item done by the kernel that `launch_items` starts.
struct TiledProduct;
void multiply_tiled(Context& context, const Multiplication& product,
                    const std::function<void(Context&, const TiledProduct&, int item_bound)>& launch_items);

// Many rows on Hopper, with no experts, and packed weights whose rows come in fours. They have the input's
// type.
void multiply_dense(Context& context, const Multiplication& product);

// Any rows, with plain weights, in f32.
void multiply_plain(Context& context, const Multiplication& product);

}  // namespace hysparse::cuda
