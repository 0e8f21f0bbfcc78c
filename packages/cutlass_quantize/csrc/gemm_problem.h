#pragma once

#include "oprack/gpu.h"

namespace oprack {

// out[i, j] = (x[i, :] . w[j, :]) * x_scale[i] * w_scale[j] + bias[j], for e4m3 x [m, k] and
// w [n, k] and bf16 out. Rows of the three matrices start on 16-byte boundaries.
struct GemmProblem {
  const void* x;
  const void* w;
  void* out;
  const float* x_scale;
  const float* w_scale;
  const float* bias;  // May be null.
  int m, n, k;
  int64_t x_stride, w_stride, out_stride;
};

}  // namespace oprack
