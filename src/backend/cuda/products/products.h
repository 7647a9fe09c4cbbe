#pragma once

#include "backend/cuda/products/blas.h"
#include "backend/cuda/products/multiplication.h"
#include "backend/cuda/sparse/sparse_products.h"

namespace hysparse::cuda {

// The operations that multiply by weights, each by the kernel that suits its size.
class Products {
 public:
  Products(Context& context, bool quantize_activations)
      : context_(context), quantize_activations_(quantize_activations) {}

  void linear(const Linear& op);
  void route(const Route& op);
  void feed_forward(const FeedForward& op);

  Blas& blas() { return blas_; }
  SparseProducts& sparse() { return sparse_; }

 private:
  void multiply(const Multiplication& product);
  bool suits_rounding(const Multiplication& product) const;
  // They share an input.
  void multiply_rounded(std::span<const Multiplication> products);
  bool suits_blas(const Multiplication& product) const;
  void multiply_by_blas(const Multiplication& product);

  Context& context_;
  bool quantize_activations_;
  Blas blas_;
  SparseProducts sparse_{context_, [this](const Multiplication& product) { multiply(product); }};
};

}  // namespace hysparse::cuda
