// silu(x0) * x1 in fp32: rounded, quantized, and its gradients.
#pragma once

#include <cmath>

#include "fp8_rows.h"
#include "oprack/gpu.h"
#include "valid_count.h"

namespace oprack {

struct SiluMul {
  Matrix x0, x1;
  DType dtype;
  ValidCount rows;
};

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

OPRACK_HOST_DEVICE float silu_times(float x0, float x1) { return x0 * sigmoid(x0) * x1; }

// The derivatives of `silu_times` by x0 and by x1.
OPRACK_HOST_DEVICE float by_x0(float x0, float x1) {
  const float s = sigmoid(x0);
  return s * (1.0f + x0 * (1.0f - s)) * x1;
}
OPRACK_HOST_DEVICE float by_x1(float x0) { return x0 * sigmoid(x0); }

void launch_silu_mul(const Gpu& gpu, const SiluMul& problem, void* out);
void launch_silu_mul_quant(const Gpu& gpu, const SiluMul& problem, const Fp8Rows& out);
// Each row of `grads` is the gradient of x0 followed by that of x1; zeros for a skipped row.
void launch_silu_mul_backward(const Gpu& gpu, const SiluMul& problem, const Matrix& grad_out,
                              void* grads);

}  // namespace oprack
