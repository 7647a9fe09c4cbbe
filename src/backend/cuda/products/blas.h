#pragma once

#include <cublasLt.h>

#include "backend/cuda/context.h"

namespace hysparse::cuda {

// Large plain products, by cuBLASLt.
class Blas {
 public:
  // Whether operands may have scales, which FP8 ones need.
  static constexpr bool kScalesRows = CUBLAS_VERSION >= 120900;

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
