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

  // A row-major matrix. In FP8 it has a scale for each row.
  struct Operand {
    Rows values;
    const float* scales = nullptr;
    bool transposed = false;  // a weight that is [in, out]
  };

  // output = input * weight transposed
  void multiply(Context& context, const Operand& input, const Operand& weight, const Rows& output);

 private:
  // Made on first use, since that takes a while and small models never need it.
  cublasLtHandle_t handle_ = nullptr;
  Buffer workspace_;
};

}  // namespace hysparse::cuda
