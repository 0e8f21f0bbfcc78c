// The gate of SwiGLU, for the CPU and the GPU.
#pragma once

#include <cmath>

#include "oprack/basics.h"

namespace oprack {

// e^x without a branch or a call, so that CPU loops use vectors: 2^n times a Taylor series of the
// rest. It overflows from 88.4 on, and stops falling at -87; next to a 1, neither shows.
inline float exp_for_sigmoid(float x) {
  constexpr float kRounder = 12582912.0f;  // Adding 1.5 * 2^23 leaves an integer in the low bits.
  x = x < -87.0f ? -87.0f : x;
  x = x > 89.0f ? 89.0f : x;
  const float shifted = x * 1.442695041f + kRounder, n = shifted - kRounder;
  const float rest = x - n * 0.6875f - n * 0.00564718056f;  // ln 2, whose first product is exact.
  float series = 1.0f / 5040;
  series = series * rest + 1.0f / 720;
  series = series * rest + 1.0f / 120;
  series = series * rest + 1.0f / 24;
  series = series * rest + 1.0f / 6;
  series = ((series * rest + 0.5f) * rest + 1.0f) * rest + 1.0f;
  return series * std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
}

OPRACK_HOST_DEVICE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0f, 1.0f + expf(-x));
#else
  return 1.0f / (1.0f + exp_for_sigmoid(-x));
#endif
}

// For results of at most 16 bits. On a GPU it is four instructions, and off by a millionth.
OPRACK_HOST_DEVICE float quick_sigmoid(float x) {
#ifdef __CUDA_ARCH__
  float y = x * -1.442695041f;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
#else
  return sigmoid(x);
#endif
}

OPRACK_HOST_DEVICE float silu_times(float x0, float x1) { return x0 * sigmoid(x0) * x1; }

}  // namespace oprack
