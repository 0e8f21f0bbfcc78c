// Prefix sums along rows. Sums are kept in a wider type, so that integer overflow is seen exactly
// and floats are rounded once.
#pragma once

#include <limits>
#include <type_traits>

#include "oprack/gpu.h"

namespace oprack {

// Each output row has `output_width` elements: the input's width, or one more for the total.
struct Scan {
  Matrix input;
  void* output;  // Contiguous.
  int64_t output_width;
  bool inclusive;
  DType dtype;
  ErrorSink overflow;  // Reports the flat output position.
};

template <typename T>
using SumOf = std::conditional_t<std::is_same_v<T, int32_t>, int64_t,
                                 std::conditional_t<std::is_same_v<T, int64_t>, __int128, double>>;

template <typename T>
OPRACK_HOST_DEVICE SumOf<T> widen(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    return static_cast<float>(value);
  }
}

// An integer sum that does not fit gives 0 and clears `fits`.
template <typename T>
OPRACK_HOST_DEVICE T narrow(SumOf<T> sum, bool& fits) {
  if constexpr (std::is_integral_v<T>) {
    const T value = static_cast<T>(sum);
    fits = value == sum;
    return fits ? value : 0;
  } else {
    fits = true;
    return static_cast<T>(static_cast<float>(sum));
  }
}

struct ScanPlan {
  int vectors_per_thread;  // Odd, which keeps shared memory free of bank conflicts.
  int64_t tiles_per_row;   // With one, the scan is a single launch without scratch memory.
};

inline constexpr int kScanThreads = 256;

// Small tiles spread a short scan over the GPU; large ones keep enough bytes in flight. On an
// H100 the three sizes are the quickest for 2^16, 2^20 and 2^26 int32 values.
inline ScanPlan plan_scan(int64_t rows, int64_t vectors_per_row, int sm_count) {
  const auto with = [&](int vectors) {
    return ScanPlan{vectors, ceil_div(vectors_per_row, kScanThreads * vectors)};
  };
  if (with(1).tiles_per_row > 1 && with(5).tiles_per_row == 1) return with(5);
  if (with(1).tiles_per_row == 1 || rows * with(1).tiles_per_row <= sm_count) return with(1);
  return with(rows * with(5).tiles_per_row <= 4 * sm_count ? 5 : 11);
}

void launch_scan(const Gpu& gpu, const Scan& scan);

}  // namespace oprack
