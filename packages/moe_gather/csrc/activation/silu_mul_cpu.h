#pragma once

#include "activation/silu_mul.h"
#include "oprack/codecs/fp8_cpu.h"

namespace oprack {

inline constexpr int kExpCost = 2;  // In elements moved.

template <typename T, typename Out>
void silu_mul_row(const SiluMul& p, int64_t row, Out* out) {
  const T *x0 = p.x0.row<T>(row), *x1 = p.x1.row<T>(row);
  vectorized([=, width = p.x0.width] {
    for (int64_t i = 0; i < width; ++i) out[i] = silu_times(x0[i], x1[i]);
  });
}

template <typename T>
void silu_mul_cpu(const SiluMul& p, T* out) {
  const int64_t width = p.x0.width, valid = p.rows.get();
  parallel_each(valid, kExpCost * width,
                [&](int64_t row) { silu_mul_row<T>(p, row, out + row * width); });
  std::fill(out + valid * width, out + p.rows.all * width, T(0.0f));
}

template <typename T>
void silu_mul_quant_cpu(const SiluMul& p, const Fp8Rows& out) {
  quantize_rows_cpu(out, p.rows.get(), p.rows.all,
                    [&](int64_t row, float* to) { silu_mul_row<T>(p, row, to); });
}

template <typename T>
void silu_mul_backward_cpu(const SiluMul& p, const Matrix& grad_out, T* grads) {
  const int64_t width = p.x0.width, valid = p.rows.get();
  parallel_each(valid, kExpCost * width, [&](int64_t row) {
    const T *x0 = p.x0.row<T>(row), *x1 = p.x1.row<T>(row), *g = grad_out.row<T>(row);
    T* out = grads + 2 * row * width;
    vectorized([=] {
      for (int64_t i = 0; i < width; ++i) {
        const float a = x0[i], b = x1[i], seed = g[i];
        const float first = seed * by_x0(a, b), second = seed * by_x1(a);
        out[i] = first;
        out[width + i] = second;
      }
    });
  });
  std::fill(grads + 2 * valid * width, grads + 2 * p.rows.all * width, T(0.0f));
}

}  // namespace oprack
