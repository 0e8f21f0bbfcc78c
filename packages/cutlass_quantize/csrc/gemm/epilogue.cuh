// What the epilogues of the tensor core kernels share.
#pragma once

#include "gemm/activation.h"
#include "oprack/vector.cuh"

namespace oprack {

// A bias is read long before it is needed, and converting it at once would wait for it.
__device__ __forceinline__ uint32_t read_bits(const void* floats, int64_t i, DType dtype) {
  if (dtype == DType::kFloat32) return static_cast<const uint32_t*>(floats)[i];
  return static_cast<const uint16_t*>(floats)[i];
}

__device__ __forceinline__ float float_of_bits(uint32_t bits, DType dtype) {
  if (dtype == DType::kFloat16) return __ushort_as_half(bits);
  return __uint_as_float(dtype == DType::kFloat32 ? bits : bits << 16);
}

template <int kWidth>
__device__ __forceinline__ Vector<BFloat16, kWidth> activate(const Activation& activation,
                                                             const Vector<BFloat16, kWidth>& gates,
                                                             const Vector<BFloat16, kWidth>& ups) {
  Vector<BFloat16, kWidth> results;
  activation.dispatch([&]<Function kFunction>() {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) results[i] = activation.apply<kFunction>(gates[i], ups[i]);
  });
  return results;
}

}  // namespace oprack
