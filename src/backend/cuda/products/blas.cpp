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
  const cudaDataType type = rows.type == DType::f32 ? CUDA_R_32F : CUDA_R_16BF;
  cublasLtMatrixLayoutOpaque_t layout{};
  check_blas(cublasLtMatrixLayoutInit(&layout, type, rows.cols, rows.rows, rows.cols));
  return layout;
}

}  // namespace

Blas::~Blas() {
  if (handle_ != nullptr) cublasLtDestroy(handle_);
}

void Blas::multiply(Context& context, const Rows& input, const Rows& weight, const Rows& output,
                    bool in_by_out) {
  if (handle_ == nullptr) {
    workspace_ = allocate_device(kWorkspaceBytes);
    check_blas(cublasLtCreate(&handle_));
  }
  cublasLtMatmulDescOpaque_t product{};
  check_blas(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const cublasOperation_t turn = in_by_out ? CUBLAS_OP_N : CUBLAS_OP_T;
  check_blas(cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSA, &turn, sizeof(turn)));
  auto weight_layout = layout_of(weight);
  auto input_layout = layout_of(input);
  auto output_layout = layout_of(output);
  const float one = 1;
  const float zero = 0;
  check_blas(cublasLtMatmul(handle_, &product, &one, weight.data, &weight_layout, input.data, &input_layout,
                            &zero, output.data, &output_layout, output.data, &output_layout, nullptr,
                            workspace_.get(), kWorkspaceBytes, context.stream));
}

}  // namespace hysparse::cuda
