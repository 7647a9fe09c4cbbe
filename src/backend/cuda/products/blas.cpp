#include "backend/cuda/products/blas.h"

#include <memory>

#include "base/fail.h"

namespace hysparse::cuda {
namespace {

constexpr size_t kWorkspaceBytes = size_t{32} << 20;

void check_blas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorKind::out_of_memory : ErrorKind::device,
       "cuBLAS failed: ", cublasLtGetStatusString(status));
}

// cuBLAS is column-major, so it sees each matrix transposed.
cublasLtMatrixLayoutOpaque_t layout_of(const Rows& rows) {
  const cudaDataType type = rows.type == DType::f32    ? CUDA_R_32F
                            : rows.type == DType::bf16 ? CUDA_R_16BF
                                                       : CUDA_R_8F_E4M3;
  cublasLtMatrixLayoutOpaque_t layout{};
  check_blas(cublasLtMatrixLayoutInit(&layout, type, rows.cols, rows.rows, rows.cols));
  return layout;
}

template <typename T>
void set(cublasLtMatmulDescOpaque_t& product, cublasLtMatmulDescAttributes_t attribute, const T& value) {
  check_blas(
      cublasLtMatmulDescSetAttribute(&product, attribute, static_cast<const void*>(&value), sizeof(T)));
}

}  // namespace

Blas::~Blas() {
  if (handle_ != nullptr) cublasLtDestroy(handle_);
}

void Blas::multiply(Context& context, const Operand& input, const Operand& weight, const Rows& output) {
  if (handle_ == nullptr) {
    workspace_ = allocate_device(kWorkspaceBytes);
    check_blas(cublasLtCreate(&handle_));
  }
  cublasLtMatmulDescOpaque_t product{};
  check_blas(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  set(product, CUBLASLT_MATMUL_DESC_TRANSA, weight.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
#if CUBLAS_VERSION >= 120900
  if (weight.scales != nullptr) {
    set(product, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set(product, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set(product, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weight.scales);
    set(product, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, input.scales);
  }
#endif
  auto weight_layout = layout_of(weight.values);
  auto input_layout = layout_of(input.values);
  auto output_layout = layout_of(output);
  const float one = 1;
  const float zero = 0;
  check_blas(cublasLtMatmul(handle_, &product, &one, weight.values.data, &weight_layout, input.values.data,
                            &input_layout, &zero, output.data, &output_layout, output.data, &output_layout,
                            nullptr, workspace_.get(), kWorkspaceBytes, context.stream));
}

}  // namespace hysparse::cuda
