// Vector loads and stores.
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

// Values in registers, which may be more than fit a Vector.
template <typename T, int kWidth>
struct Array {
  T values[kWidth];

  __device__ __forceinline__ T operator[](int i) const { return values[i]; }
};

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace oprack
