// Quantizing to FP8 on the CPU, in loops that `vectorized` turns into vector code.
#pragma once

#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e5m2.h>

#include "oprack/codecs/fp8.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"

namespace oprack {

// The largest magnitude, ignoring NaN. Only as integers does the compiler compare them in vectors.
template <typename T>
float largest_magnitude(const T* values, int64_t count) {
  constexpr int32_t kInfinity = 0x7f800000;
  int32_t most = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = std::bit_cast<int32_t>(static_cast<float>(values[i])) & INT32_MAX;
    const int32_t number = bits & -(bits <= kInfinity);
    most = number > most ? number : most;
  }
  return std::bit_cast<float>(most);
}

// Rounds to nearest even, and saturates.
inline uint8_t to_fp8(float x, DType format = DType::kE4M3) {
  x = std::clamp(x, -fp8_max(format), fp8_max(format));
  return format == DType::kE5M2 ? torch::headeronly::Float8_e5m2(x).x
                                : torch::headeronly::Float8_e4m3fn(x).x;
}

// Quantizes rows of T that share one scale, and returns that scale.
template <typename T>
float quantize_fp8_cpu(const Matrix rows, uint8_t* out, int64_t out_stride, ScaleRule rule,
                       float limit, DType format = DType::kE4M3) {
  float amax = 0;
  for (int64_t row = 0; row < rows.rows; ++row) {
    amax = std::max(amax, largest_magnitude(rows.row<T>(row), rows.width));
  }
  const auto write = [&](auto rescale) {
    for (int64_t row = 0; row < rows.rows; ++row) {
      std::transform(rows.row<T>(row), rows.row<T>(row) + rows.width, out + row * out_stride,
                     [=](float x) { return to_fp8(rescale(x), format); });
    }
  };
  if (rule == ScaleRule::kDivide) {
    const float scale = fp8_scale(amax, limit, format);
    write([=](float x) { return x / scale; });
    return scale;
  }
  const float multiplier = fp8_multiplier(amax, limit);
  write([=](float x) { return x * multiplier; });
  return 1 / multiplier;
}

// Quantizes the first `valid` of `all` rows, each of which `fill(row, floats)` computes, and zeroes
// the rest.
template <typename Fill>
void quantize_rows_cpu(const Fp8Rows& out, int64_t valid, int64_t all, const Fill& fill) {
  const int64_t width = out.width;
  std::fill(out.values + valid * width, out.values + all * width, 0);
  std::fill(out.scales + valid, out.scales + all, 0);
  parallel_ranges(valid, 2 * width, [&](int64_t begin, int64_t end) {
    const float limit = out.limit.get();
    std::vector<float> buffer(width);
    for (int64_t row = begin; row < end; ++row) {
      fill(row, buffer.data());
      vectorized([&] {
        out.scales[row] =
            quantize_fp8_cpu<float>({buffer.data(), 1, width}, out.values + row * width, width,
                                    ScaleRule::kMultiply, limit);
      });
    }
  });
}

}  // namespace oprack
