// The GPU's sum over the picks of an item.
#pragma once

#include "oprack/vector.cuh"
#include "sparse/inverse_index.h"

namespace oprack {

// The running sums of a vector. Callers load the first pick's values apart, since most items
// have no other.
template <typename T, int kWidth>
struct alignas(kWidth > 1 ? kVectorBytes : sizeof(Accumulator<T>)) VectorSums {
  Accumulator<T> sums[kWidth];

  __device__ __forceinline__ static VectorSums of(const Vector<T, kWidth>& values) {
    VectorSums result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result.sums[i] = values[i];
    return result;
  }

  __device__ __forceinline__ Accumulator<T> operator[](int i) const { return sums[i]; }

  // Adds `load(at)`, a Vector or VectorSums, for each `at` in [first, last), in order.
  template <typename Load>
  __device__ __forceinline__ void add(uint32_t first, uint32_t last, const Load& load) {
    using Loaded = decltype(load(first));
    constexpr uint32_t kInFlight = sizeof(Loaded) > kVectorBytes ? 2 : 4;
    for (uint32_t left = last - first; left > 0; left -= min(left, kInFlight)) {
      Loaded values[kInFlight];
#pragma unroll
      for (uint32_t k = 0; k < kInFlight; ++k) values[k] = load(last - left + min(k, left - 1));
#pragma unroll
      for (uint32_t k = 0; k < kInFlight; ++k) {
        if (k >= left) break;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums[i] += static_cast<Accumulator<T>>(values[k][i]);
      }
    }
  }

  __device__ __forceinline__ Vector<T, kWidth> rounded() const {
    Vector<T, kWidth> values;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = sums[i];
    return values;
  }
};

}  // namespace oprack
