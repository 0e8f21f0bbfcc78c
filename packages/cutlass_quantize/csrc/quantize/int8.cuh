#pragma once

#include "oprack/vector.cuh"

namespace oprack {

// Rounds to nearest even, and saturates. NaN becomes 0.
template <int kWidth>
__device__ __forceinline__ Vector<uint8_t, kWidth> to_int8(const Array<float, kWidth>& x) {
  Vector<uint8_t, kWidth> q;
  if constexpr (kWidth == 1) {
    q[0] = max(-128, min(127, __float2int_rn(x[0])));
  } else {
    uint32_t* words = reinterpret_cast<uint32_t*>(&q.raw);
#pragma unroll
    for (int i = kWidth - 2; i >= 0; i -= 2) {  // Each pair moves the last to the high bytes.
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
          : "+r"(words[i / 4])
          : "r"(__float2int_rn(x[i + 1])), "r"(__float2int_rn(x[i])));
    }
  }
  return q;
}

}  // namespace oprack
