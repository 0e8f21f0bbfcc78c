#pragma once

#include <cmath>
#include <span>

#include "oprack/codecs/fp8_cpu.h"
#include "oprack/dispatch.h"
#include "quantize/int8_cpu.h"
#include "quantize/tiles.h"

namespace oprack {

template <typename T>
void quantize_int8_row_cpu(const QuantizeTiles& p, int64_t row) {
  const std::span<const T> values(p.input.row<T>(row), p.input.width);
  const bool has_nan = std::ranges::count_if(values, [](float x) { return x != x; }) > 0;
  const float amax = has_nan ? INFINITY : largest_magnitude(values.data(), values.size());
  const float reciprocal = 1 / (p.scales[row] = int8_scale(amax));
  std::ranges::transform(values, p.output + row * p.input.width,
                         [=](float x) { return to_int8(x * reciprocal); });
}

template <typename T>
void quantize_tile_cpu(const QuantizeTiles& p, int64_t down, int64_t across) {
  if (p.tiling == Tiling::kInt8Rows) return quantize_int8_row_cpu<T>(p, down);
  const int64_t top = down * p.tile_rows, left = across * p.tile_width;
  const Matrix tile{p.input.row<T>(top) + left, std::min(p.tile_rows, p.input.rows - top),
                    std::min(p.tile_width, p.input.width - left), p.input.stride};
  p.scales[down * p.scale_stride_down + across * p.scale_stride_across] =
      quantize_fp8_cpu<T>(tile, p.output + top * p.input.width + left, p.input.width,
                          p.tiling == Tiling::kRows ? ScaleRule::kDivide : ScaleRule::kMultiply,
                          p.limit.get(), p.format);
}

inline void quantize_tiles_cpu(const QuantizeTiles& p) {
  dispatch_float(p.input_dtype, [&]<typename T>() {
    parallel_each(p.tiles_down * p.tiles_across, p.tile_rows * p.tile_width, [&](int64_t i) {
      vectorized([&] { quantize_tile_cpu<T>(p, i / p.tiles_across, i % p.tiles_across); });
    });
  });
}

}  // namespace oprack
