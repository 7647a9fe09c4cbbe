#include "backend/cuda/tensor_map.h"

#include <cudaTypedefs.h>

#include "backend/cuda/context.h"
#include "base/fail.h"

namespace hysparse::cuda {

CUtensorMap tensor_map(const void* data, int element_bytes, Extent matrix, Extent box) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t stride = matrix.cols * element_bytes;
  const cuuint32_t box_sizes[] = {static_cast<cuuint32_t>(box.cols), static_cast<cuuint32_t>(box.rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, type, 2, const_cast<void*>(data), sizes, &stride, box_sizes, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 element_bytes == 2 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail(ErrorKind::device, "CUDA cannot map a matrix for copying: error ", status);
  return map;
}

}  // namespace hysparse::cuda
