#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "oprack/launch.cuh"

namespace oprack {

inline PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault));
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// Lets TMA move boxes of a matrix. Reads beyond its edges give zeros, and writes are dropped. With
// `wide_fetch`, L2 fetches 256 bytes of a row at a time.
inline CUtensorMap map_of(const Matrix& matrix, int element_bytes, int box_rows, int box_width,
                          bool swizzled = true, bool wide_fetch = false) {
  static const auto encode = find_encoder();
  const cuuint64_t sizes[] = {cuuint64_t(matrix.width), cuuint64_t(matrix.rows)};
  const cuuint64_t stride = matrix.stride * element_bytes;
  const cuuint32_t box[] = {cuuint32_t(box_width), cuuint32_t(box_rows)}, steps[] = {1, 1};
  const int box_bytes = box_width * element_bytes;
  CUtensorMap map;
  const CUresult status = encode(
      &map,
      element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
      : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                           : CU_TENSOR_MAP_DATA_TYPE_UINT32,
      2, const_cast<void*>(matrix.data), sizes, &stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      !swizzled         ? CU_TENSOR_MAP_SWIZZLE_NONE
      : box_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
      : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                        : CU_TENSOR_MAP_SWIZZLE_128B,
      wide_fetch ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with code " + std::to_string(status));
  }
  return map;
}

}  // namespace oprack
