#pragma once

#include <cublasLt.h>

#include "backend/cuda/context.h"

namespace hysparse::cuda {

// Large plain products, by cuBLASLt.
class Blas {
 public:
  Blas() = default;
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  // output = input * weight transposed; or times the weight itself, if that is [in, out]
  void multiply(Context& context, const Rows& input, const Rows& weight, const Rows& output,
                bool in_by_out = false);

 private:
  // Made on first use, since that takes a while and small models never need it.
  cublasLtHandle_t handle_ = nullptr;
  Buffer workspace_;
};

}  // namespace hysparse::cuda
