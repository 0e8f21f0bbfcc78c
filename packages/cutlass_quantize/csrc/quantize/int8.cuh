#pragma once

#include "oprack/vector.cuh"

namespace oprack {

// Rounds to nearest even, and saturates. NaN becomes 0.
template <int kWidth>
__device__ __forceinline__ Vector<uint8_t, kWidth> to_int8(const Array<float, kWidth>& x) {
  Vector<uint8_t, kWidth> q;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) q[i] = max(-128, min(127, __float2int_rn(x[i])));
  return q;
}

}  // namespace oprack
