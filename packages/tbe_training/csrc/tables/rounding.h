// Stochastic rounding to fp16 and bf16. The noise is a function of the step, row and column, so
// it is the same on both devices and does not depend on which thread stores a weight.
#pragma once

#include "oprack/basics.h"

namespace oprack {

inline constexpr uint32_t kGolden = 0x9e3779b9;

OPRACK_HOST_DEVICE uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// A weight's noise is the high bits of its row's part times its column's. Both steps are
// bijections, so it is as uniform as the step's noise.
OPRACK_HOST_DEVICE uint32_t row_noise(uint32_t step_noise, int64_t row) {
  return scramble(static_cast<uint32_t>(row + (row >> 32) * kGolden) * kGolden ^ step_noise);
}
OPRACK_HOST_DEVICE uint32_t column_noise(uint32_t column) { return scramble(column + kGolden) | 1; }

// Adds noise to the `kDropped` low bits, and drops them.
template <int kDropped>
OPRACK_HOST_DEVICE float drop_bits(float value, uint32_t noise) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value) + (noise >> (32 - kDropped));
  return __builtin_bit_cast(float, bits >> kDropped << kDropped);
}

// The subnormals of fp16 have fewer digits, so they must be moved to where fp32 has as few.
OPRACK_HOST_DEVICE float dither_fp16(float value, uint32_t noise) {
#ifdef __CUDA_ARCH__
  return drop_bits<13>(value * 0x1p-112f, noise) * 0x1p112f;
#else
  // The same, without the fp32 subnormals that a CPU is slow at, or is told to flush.
  constexpr float kLeastNormal = 0x1p-14f;
  const float size = __builtin_fabsf(value), lift = size < kLeastNormal ? kLeastNormal : 0.0f;
  return __builtin_copysignf(drop_bits<13>(size + lift, noise) - lift, value);
#endif
}

// One of the two values of `kDtype` around `value`, each with a probability of its nearness.
template <DType kDtype>
OPRACK_HOST_DEVICE float dither(float value, uint32_t noise) {
  const float rounded =
      kDtype == DType::kFloat16 ? dither_fp16(value, noise) : drop_bits<16>(value, noise);
  return value == value ? rounded : value;
}

}  // namespace oprack
