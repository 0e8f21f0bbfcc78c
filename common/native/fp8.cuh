// The two passes of an FP8 quantizer, a vector at a time: the largest magnitude, and the cast.
#pragma once

#include <cuda_fp8.h>

#include "oprack/vector.cuh"

namespace oprack {

// The largest magnitude, ignoring NaN. 16-bit types are compared two at a time.
template <template <typename, int> class Values, typename T, int kWidth>
__device__ __forceinline__ float magnitude(const Values<T, kWidth>& x) {
  if constexpr (sizeof(T) == 2 && kWidth > 1) {
    using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
    const Pair* pairs = reinterpret_cast<const Pair*>(&x.raw);
    Pair most = __habs2(pairs[0]);
#pragma unroll
    for (int i = 1; i < kWidth / 2; ++i) most = __hmax2(most, __habs2(pairs[i]));
    return fmaxf(static_cast<float>(most.x), static_cast<float>(most.y));
  } else {
    float most = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) most = fmaxf(most, fabsf(static_cast<float>(x[i])));
    return most;
  }
}

// Casts `rescale(x[i])`, rounding to nearest even and saturating.
template <__nv_fp8_interpretation_t kFormat, template <typename, int> class Values, typename T,
          int kWidth, typename Rescale>
__device__ __forceinline__ Vector<uint8_t, kWidth> quantize(const Values<T, kWidth>& x,
                                                            Rescale rescale) {
  Vector<uint8_t, kWidth> q;
  if constexpr (kWidth == 1) {
    q[0] = __nv_cvt_float_to_fp8(rescale(static_cast<float>(x[0])), __NV_SATFINITE, kFormat);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      const float2 pair{rescale(static_cast<float>(x[i])), rescale(static_cast<float>(x[i + 1]))};
      reinterpret_cast<uint16_t*>(&q.raw)[i / 2] =
          __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, kFormat);
    }
  }
  return q;
}

}  // namespace oprack
