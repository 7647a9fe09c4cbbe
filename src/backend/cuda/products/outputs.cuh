// From sums to outputs, and from rows of the output to batches.
#pragma once

#include "backend/cuda/elements.cuh"
#include "backend/cuda/products/multiplication.h"

namespace hysparse::cuda {

// Every activation is x times a sigmoid. ReLU's is so steep that it is a step.
__device__ inline float gated(Activation activation, float gate, float up) {
  if (activation == Activation::clamped_swiglu) {
    gate = fminf(gate, kSwigluLimit);
    return (fminf(fmaxf(up, -kSwigluLimit), kSwigluLimit) + 1) * gate * gate_of(kSwigluSlope * gate);
  }
  const bool gelu = activation == Activation::gelu_tanh;
  const float slope = gelu ? 1.5957691216F : activation == Activation::relu_squared ? 1e30F : 1;
  return up * gate * gate_of(gate * (slope + (gelu ? 0.0713548163F : 0) * gate * gate));
}

__device__ inline float relu_squared(float value) { return value * fmaxf(value, 0); }

// Finishes the sums of the weight's rows `first`, which is even, and `first + 1`.
__device__ inline void store_pair(const Multiplication& product, int64_t row, int first, float2 sums,
                                  int expert = 0) {
  const Rows& output = product.output;
  const auto put = [&](int col, float value) {
    if (col < output.cols) store(output.data, output.type, row * output.cols + col, value);
  };
  if (product.bias != nullptr) {
    const int rows = product.weight.gated ? 2 * output.cols : output.cols;
    if (first < rows) sums.x += product.bias[expert * rows + first];
    if (first + 1 < rows) sums.y += product.bias[expert * rows + first + 1];
  }
  if (product.weight.gated) {
    put(first / 2, gated(product.activation, sums.x, sums.y));
  } else {
    if (product.activation == Activation::relu_squared) sums = {relu_squared(sums.x), relu_squared(sums.y)};
    put(first, sums.x);
    put(first + 1, sums.y);
  }
}

inline int batch_bound(const Multiplication& product, int rows_in_batch) {
  return product.grouping.batches != nullptr ? product.grouping.count_bound
                                             : ceil_div(product.output.rows, rows_in_batch);
}

__device__ inline int batch_count(const Multiplication& product, int rows_in_batch) {
  return product.grouping.batches != nullptr ? *product.grouping.count
                                             : ceil_div(product.output.rows, rows_in_batch);
}

__device__ inline Batch batch_at(const Multiplication& product, int index, int rows_in_batch) {
  if (product.grouping.batches != nullptr) return product.grouping.batches[index];
  return {0, index * rows_in_batch, min(rows_in_batch, product.output.rows - index * rows_in_batch)};
}

__device__ inline int input_row(const Multiplication& product, int row) {
  return product.grouping.input_rows != nullptr ? product.grouping.input_rows[row] : row;
}

}  // namespace hysparse::cuda
