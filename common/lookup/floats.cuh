// Adjacent floats in registers, stored in a dtype that is known only at run time. The branch is
// uniform, and it spares each kernel nine copies for its table and gradient dtypes.
#pragma once

#include "lookup/tables.h"
#include "oprack/vector.cuh"

namespace oprack {

// For an address that has passed through shared memory, and would otherwise be used as a generic
// one.
template <typename T>
__device__ __forceinline__ T* global(T* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

template <int kWidth>
struct Floats {
  Vector<float, kWidth> values;

  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
  __device__ __forceinline__ float& operator[](int i) { return values[i]; }

  // Leaves 16-bit values packed until `unpack`, so that nothing has to wait for the load.
  __device__ __forceinline__ void load(const char* row, int column, DType dtype) {
    row = global(row);
    if (dtype == DType::kFloat32) {
      values = Vector<float, kWidth>::load(reinterpret_cast<const float*>(row) + column);
    } else if constexpr (kWidth == 1) {
      values.raw = reinterpret_cast<const uint16_t*>(row)[column];
    } else {
      const uint2 bits = *reinterpret_cast<const uint2*>(row + 2 * int64_t{column});
      values.raw.x = bits.x;
      values.raw.y = bits.y;
    }
  }
  __device__ __forceinline__ void unpack(DType dtype) {
    if (dtype == DType::kFloat32) return;
    dtype == DType::kFloat16 ? unpack_as<Half>() : unpack_as<BFloat16>();
  }

  template <bool kStreaming = false>
  __device__ __forceinline__ void store(char* row, int column, DType dtype) const {
    if (dtype == DType::kFloat32) {
      store_as<float, kStreaming>(row, column);
    } else if (dtype == DType::kFloat16) {
      store_as<Half, kStreaming>(row, column);
    } else {
      store_as<BFloat16, kStreaming>(row, column);
    }
  }

  __device__ __forceinline__ void add(const Floats& other, float factor = 1.0f) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] += other[i] * factor;
  }

  // Not finite if any value is not, or if they are too large to be added.
  __device__ __forceinline__ float total() const {
    float sum = values[0];
#pragma unroll
    for (int i = 1; i < kWidth; ++i) sum += values[i];
    return sum;
  }

 private:
  template <typename T>
  __device__ __forceinline__ void unpack_as() {
    Vector<T, kWidth> packed;
    if constexpr (kWidth == 1) {
      packed.raw = values.raw;
    } else {
      packed.raw = {values.raw.x, values.raw.y};
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = packed[i];
  }

  template <typename T, bool kStreaming>
  __device__ __forceinline__ void store_as(char* row, int column) const {
    Vector<T, kWidth> result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result[i] = values[i];
    T* to = reinterpret_cast<T*>(global(row)) + column;
    kStreaming ? result.store_streaming(to) : result.store(to);
  }
};

// `sum_lanes` for a whole warp at once, which needs no mask per group. `lanes` is at least 4.
__device__ __forceinline__ float sum_groups(float value, int lanes) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    if (step < 4 || step < lanes) value += __shfl_xor_sync(~0u, value, step);
  }
  return value;
}

}  // namespace oprack
