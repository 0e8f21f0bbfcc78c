// Plain types and arithmetic for kernels, planners and bindings. Needs neither torch nor CUDA.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define OPRACK_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define OPRACK_HOST_DEVICE inline
#endif

namespace oprack {

inline constexpr bool kWithCuda = OPRACK_WITH_CUDA;
inline constexpr bool kWithSm90a = OPRACK_WITH_SM90A;
inline constexpr int kWarp = 32;
inline constexpr int kVectorBytes = 16;  // The widest load or store of one GPU thread.

enum class DType { kInt32, kInt64, kFloat32, kFloat16, kBFloat16, kE4M3, kE5M2, kOther };

OPRACK_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
OPRACK_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// std::clamp goes through references, which nvcc keeps in local memory.
OPRACK_HOST_DEVICE constexpr int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

// Whether 0 <= value < limit, for limit >= 0.
OPRACK_HOST_DEVICE constexpr bool in_range(int64_t value, int64_t limit) {
  return static_cast<uint64_t>(value) < static_cast<uint64_t>(limit);
}

// The least power of two that reaches `value`, held to the powers of two [low, high].
constexpr int power_of_two_within(int64_t value, int low, int high) {
  return std::bit_ceil(static_cast<unsigned>(clamp(value, low, high)));
}

// Whether every given pointer and byte count is a multiple of `bytes`, a power of two.
template <typename... Values>
OPRACK_HOST_DEVICE bool aligned_to(int bytes, Values... values) {
  return (((uint64_t)values | ...) & (bytes - 1)) == 0;
}

// Contiguous int32 or int64 values, read in place. The branch is uniform and costs far less
// than the load, and it spares each kernel a copy per index type.
struct IndexView {
  const void* data = nullptr;
  bool wide = false;

  OPRACK_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// Rows of adjacent elements, `stride` elements apart.
struct Matrix {
  const void* data = nullptr;
  int64_t rows = 0, width = 0, stride = 0;

  template <typename T>
  OPRACK_HOST_DEVICE const T* row(int64_t i) const {
    return static_cast<const T*>(data) + i * stride;
  }
  // Whether rows of T split into whole, aligned vectors.
  template <typename T>
  bool vectorizable() const {
    return aligned_to(kVectorBytes, data, width * sizeof(T), stride * sizeof(T));
  }
};

}  // namespace oprack
