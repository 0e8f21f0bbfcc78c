// The two rules by which a largest magnitude, amax, becomes an FP8 scale: x ≈ q * scale.
#pragma once

#include "oprack/error_record.h"

namespace oprack {

OPRACK_HOST_DEVICE constexpr float fp8_max(DType format) {
  return format == DType::kE5M2 ? 57344.0f : 448.0f;
}

enum class ScaleRule { kDivide, kMultiply };  // `fp8_scale` and `fp8_multiplier`.

// The argument `scale_ub`, which caps amax.
struct AmaxLimit {
  const float* value = nullptr;
  ErrorSink bad;

  // A limit that is not positive is reported, and not applied.
  OPRACK_HOST_DEVICE float get() const {
    if (value == nullptr) return __builtin_huge_valf();
    if (*value > 0) return *value;
    bad.report(std::bit_cast<int32_t>(*value));
    return __builtin_huge_valf();
  }
};

// For q = x / scale.
OPRACK_HOST_DEVICE float fp8_scale(float amax, float limit, DType format = DType::kE4M3) {
  const float scale = (amax > limit ? limit : amax) / fp8_max(format);
  const float least = 1.0f / (512.0f * fp8_max(format));
  return scale > least ? scale : least;
}

// For e4m3 q = x * multiplier, and scale = 1 / multiplier.
OPRACK_HOST_DEVICE float fp8_multiplier(float amax, float limit) {
  constexpr float kLeastAmax = 1e-12f;
  amax = amax > limit ? limit : amax;
  return fp8_max(DType::kE4M3) / (amax > kLeastAmax ? amax : kLeastAmax);  // NaN counts as 0.
}

// Contiguous e4m3 rows, with a scale each by `fp8_multiplier`.
struct Fp8Rows {
  uint8_t* values;
  float* scales;
  int64_t width;
  AmaxLimit limit;
};

}  // namespace oprack
