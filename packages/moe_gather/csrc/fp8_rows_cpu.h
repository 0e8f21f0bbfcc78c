// The CPU kernel of fp8_rows.h.
#pragma once

#include <torch/headeronly/util/Float8_e4m3fn.h>

#include <vector>

#include "fp8_rows.h"
#include "oprack/parallel.h"
#include "oprack/simd.h"

namespace oprack {

// The largest magnitude, ignoring NaN. Only as integers does the compiler compare them in vectors.
inline float largest_magnitude(const float* values, int64_t count) {
  constexpr int32_t kInfinity = 0x7f800000;
  int32_t most = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = std::bit_cast<int32_t>(values[i]) & INT32_MAX;
    const int32_t number = bits & -(bits <= kInfinity);
    most = number > most ? number : most;
  }
  return std::bit_cast<float>(most);
}

// Quantizes the first `rows` rows, each of which `fill(row, floats)` computes.
template <typename Fill>
void quantize_rows_cpu(const Fp8Rows& out, int64_t rows, const Fill& fill) {
  const int64_t width = out.width;
  parallel_ranges(rows, 2 * width, [&](int64_t begin, int64_t end) {
    const float limit = out.limit();
    std::vector<float> buffer(width);
    for (int64_t row = begin; row < end; ++row) {
      fill(row, buffer.data());
      vectorized([&] {
        const float *from = buffer.data(), most = Fp8Rows::kMax;
        const float multiplier = Fp8Rows::multiplier(largest_magnitude(from, width), limit);
        out.scales[row] = 1.0f / multiplier;
        std::transform(from, from + width, out.values + row * width, [=](float x) {
          return torch::headeronly::Float8_e4m3fn(std::clamp(x * multiplier, -most, most)).x;
        });
      });
    }
  });
}

}  // namespace oprack
