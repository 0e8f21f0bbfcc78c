// Reductions and scans across the lanes of a warp, each in a fixed order.
#pragma once

#include "oprack/basics.h"

namespace oprack {

// Combines `value` across each aligned group of `lanes` (a power of two). The whole group must call
// it; other groups of the warp need not. Every lane gets the result.
template <typename T, typename Combine>
__device__ __forceinline__ T reduce_lanes(T value, int lanes, Combine combine) {
  const unsigned group = (~0u >> (kWarp - lanes)) << (threadIdx.x % kWarp & ~(lanes - 1));
  for (int step = lanes / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(group, value, step));
  }
  return value;
}

__device__ __forceinline__ float sum_lanes(float value, int lanes) {
  return reduce_lanes(value, lanes, [](float a, float b) { return a + b; });
}

// The bits of the warp's largest magnitude. Magnitudes order as their bits do, which lets one
// instruction reduce a whole warp.
__device__ __forceinline__ uint32_t largest_bits_in_warp(float magnitude) {
  return __reduce_max_sync(~0u, __float_as_uint(magnitude));
}

// Applies a shuffle to a value of up to 128 bits.
template <typename Sum, typename Shuffle>
__device__ __forceinline__ Sum shuffle_wide(Sum value, Shuffle shuffle) {
  if constexpr (sizeof(Sum) == 16) {
    const uint64_t low = shuffle(static_cast<int64_t>(value));
    return Sum{shuffle(static_cast<int64_t>(value >> 64))} << 64 | low;
  } else {
    return shuffle(value);
  }
}

// These work within aligned groups of `lanes`, a power of two. The whole warp must call them.
template <typename Sum>
__device__ __forceinline__ Sum shuffle_up(Sum value, int step, int lanes = kWarp) {
  return shuffle_wide(value, [=](auto part) { return __shfl_up_sync(~0u, part, step, lanes); });
}

template <typename Sum>
__device__ __forceinline__ Sum from_last_lane(Sum value, int lanes = kWarp) {
  return shuffle_wide(value, [=](auto part) { return __shfl_sync(~0u, part, lanes - 1, lanes); });
}

template <typename Sum>
__device__ __forceinline__ Sum scan_lanes(Sum value, int lanes = kWarp) {  // Inclusive.
  const int lane = threadIdx.x & (lanes - 1);
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    if (step >= lanes) break;
    const Sum earlier = shuffle_up(value, step, lanes);
    if (lane >= step) value += earlier;
  }
  return value;
}

}  // namespace oprack
