// Vector loads and stores, and reductions across the lanes of a warp.
#pragma once

#include <cstring>
#include <type_traits>

#include "oprack/dispatch.h"

namespace oprack {

// The unsigned type that moves `kBytes` (1, 2, 4, 8 or 16) in one instruction.
template <int kBytes>
using Bits = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

// `kWidth` elements held as raw bits, so that 16-bit types stay packed in registers.
template <typename T, int kWidth>
struct Vector {
  using Raw = Bits<sizeof(T) * kWidth>;
  Raw raw{};

  __device__ __forceinline__ static Vector load(const T* from) {
    return {*reinterpret_cast<const Raw*>(from)};
  }
  __device__ __forceinline__ void store(T* to) const { *reinterpret_cast<Raw*>(to) = raw; }

  // The streaming forms mark their cache lines as first to evict.
  __device__ __forceinline__ static Vector load_streaming(const T* from) {
    return {__ldcs(reinterpret_cast<const Raw*>(from))};
  }
  __device__ __forceinline__ void store_streaming(T* to) const {
    __stcs(reinterpret_cast<Raw*>(to), raw);
  }

  __device__ __forceinline__ T operator[](int i) const {
    return reinterpret_cast<const T*>(&raw)[i];
  }
  __device__ __forceinline__ T& operator[](int i) { return reinterpret_cast<T*>(&raw)[i]; }
};

// Combines `value` across each aligned group of `lanes` (a power of two), in a fixed order. The
// whole group must call it; other groups of the warp need not. Every lane gets the result.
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

}  // namespace oprack
