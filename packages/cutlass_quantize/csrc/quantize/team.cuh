#pragma once

#include "oprack/warp.cuh"

namespace oprack {

// The largest `amax` in each team of adjacent threads: part of a warp, or whole warps. The whole
// block calls it, once.
__device__ __forceinline__ float largest_in_team(float amax, int team) {
  __shared__ uint32_t by_warp[kWarp];
  if (team < kWarp) return reduce_lanes(amax, team, [](float a, float b) { return fmaxf(a, b); });
  const uint32_t bits = largest_bits_in_warp(amax);
  if (team == kWarp) return __uint_as_float(bits);
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = bits;
  __syncthreads();
  const int peer = (threadIdx.x & -team) / kWarp + (threadIdx.x & (team / kWarp - 1));
  return __uint_as_float(__reduce_max_sync(~0u, by_warp[peer]));
}

}  // namespace oprack
