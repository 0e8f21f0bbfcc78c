// silu(x0) * x1 in fp32: rounded, quantized, and its gradients.
#pragma once

#include "oprack/codecs/fp8.h"
#include "oprack/gpu.h"
#include "oprack/silu.h"
#include "pairs/valid_count.h"

namespace oprack {

struct SiluMul {
  Matrix x0, x1;
  DType dtype;
  ValidCount rows;
};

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
