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
inline constexpr int kWarp = 32;
inline constexpr int kVectorBytes = 16;  // The widest load or store of one GPU thread.

enum class DType { kInt32, kInt64, kFloat32, kFloat16, kBFloat16, kE4M3, kE5M2, kFloat64, kOther };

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

// The most bytes, up to a vector, of which every given pointer and byte count is a multiple.
template <typename... Values>
int widest_access(Values... values) {
  return 1 << std::countr_zero(((uint64_t)values | ... | kVectorBytes));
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

// Calls `body` with a typed pointer. Several loads can then be in flight at once, which the branch
// in IndexView prevents.
template <typename Body>
OPRACK_HOST_DEVICE auto with_pointer(const IndexView& view, const Body& body) {
  if (view.wide) return body(static_cast<const int64_t*>(view.data));
  return body(static_cast<const int32_t*>(view.data));
}

// Contiguous int32 or int64 results.
struct IndexOutput {
  void* data = nullptr;
  bool wide = false;

  OPRACK_HOST_DEVICE int bytes_each() const { return wide ? 8 : 4; }
  OPRACK_HOST_DEVICE void set(int64_t i, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(data)[i] = value;
    } else {
      static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
    }
  }
};

struct Range {
  int64_t begin, end;

  OPRACK_HOST_DEVICE int64_t size() const { return end - begin; }
  OPRACK_HOST_DEVICE bool holds(int64_t i) const { return begin <= i && i < end; }
  // Whether it is in order, and lies inside [0, limit).
  OPRACK_HOST_DEVICE bool within(int64_t limit) const {
    return 0 <= begin && begin <= end && end <= limit;
  }
};

// From `offsets[i]` to `offsets[i + 1]`, unchecked. Both loads are in flight at once.
OPRACK_HOST_DEVICE Range range_at(const IndexView& offsets, int64_t i) {
  return with_pointer(offsets, [&](const auto* at) { return Range{at[i], at[i + 1]}; });
}

// The last i in [0, count) with sorted[i] <= value, or -1. It stays in bounds whatever the order.
template <typename Sorted, typename Value>
OPRACK_HOST_DEVICE int64_t last_at_most(const Sorted& sorted, int64_t count, Value value) {
  int64_t low = -1;
  for (int64_t high = count; high - low > 1;) {
    const int64_t middle = (low + high) >> 1;
    const bool reached = sorted[middle] <= value;
    low = reached ? middle : low;
    high = reached ? high : middle;
  }
  return low;
}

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
