// Rows quantized to e4m3: r = 448 / clamp(amax, 1e-12, limit), q = x * r, and scale = 1 / r.
#pragma once

#include "oprack/errors.h"

namespace oprack {

struct Fp8Rows {
  static constexpr float kMax = 448.0f, kLeastAmax = 1e-12f;

  uint8_t* values;  // Contiguous.
  float* scales;
  int64_t width;
  const float* amax_limit;  // One element, or null.
  ErrorSink bad_limit;

  // A limit that is not positive is reported, and not applied.
  OPRACK_HOST_DEVICE float limit() const {
    if (amax_limit == nullptr) return __builtin_huge_valf();
    if (*amax_limit > 0) return *amax_limit;
    bad_limit.report(std::bit_cast<int32_t>(*amax_limit));
    return __builtin_huge_valf();
  }
  OPRACK_HOST_DEVICE static float multiplier(float amax, float limit) {
    amax = amax > limit ? limit : amax;
    return kMax / (amax > kLeastAmax ? amax : kLeastAmax);  // In this order NaN counts as 0.
  }
};

// A block keeps a row in registers between the two passes. What does not fit is read twice.
inline constexpr int kHeldVectors = 4;
inline constexpr int kMaxRowThreads = 512;

inline int plan_row_threads(int64_t vectors_per_row) {
  return clamp(round_up(ceil_div(vectors_per_row, kHeldVectors), kWarp), kWarp, kMaxRowThreads);
}

}  // namespace oprack
