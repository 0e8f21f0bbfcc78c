// The CPU kernel of fp8_rows.h.
#pragma once

#include <vector>

#include "fp8_rows.h"
#include "oprack/fp8_host.h"
#include "oprack/parallel.h"
#include "oprack/simd.h"
#include "valid_count.h"

namespace oprack {

// Quantizes the valid rows, each of which `fill(row, floats)` computes, and zeroes the rest.
template <typename Fill>
void quantize_rows_cpu(const Fp8Rows& out, const ValidCount& count, const Fill& fill) {
  const int64_t width = out.width, rows = count.get();
  std::fill(out.values + rows * width, out.values + count.all * width, 0);
  std::fill(out.scales + rows, out.scales + count.all, 0);
  parallel_ranges(rows, 2 * width, [&](int64_t begin, int64_t end) {
    const float limit = out.limit.get();
    std::vector<float> buffer(width);
    for (int64_t row = begin; row < end; ++row) {
      fill(row, buffer.data());
      vectorized([&] {
        const float* from = buffer.data();
        const float multiplier = fp8_multiplier(largest_magnitude(from, width), limit);
        out.scales[row] = 1.0f / multiplier;
        std::transform(from, from + width, out.values + row * width,
                       [=](float x) { return to_fp8(x * multiplier); });
      });
    }
  });
}

}  // namespace oprack
