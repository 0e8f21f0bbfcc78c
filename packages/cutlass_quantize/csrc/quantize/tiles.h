// Quantizers with a scale for each row or block. They read their input once.
#pragma once

#include "oprack/codecs/fp8.h"
#include "oprack/gpu.h"

namespace oprack {

// Whole rows follow `fp8_scale`, and blocks `fp8_multiplier`.
enum class Tiling { kRows, kBlocks, kInt8Rows };

// For q = x / scale. INT8 has no NaN, so one counts as an infinite amax, and spoils the scale.
OPRACK_HOST_DEVICE float int8_scale(float amax) { return (amax > 1e-30f ? amax : 1e-30f) / 127; }

struct QuantizeTiles {
  Tiling tiling;
  Matrix input;
  DType input_dtype, format;
  AmaxLimit limit;
  uint8_t* output;  // Contiguous.
  float* scales;
  int64_t tile_rows, tile_width;  // The last tiles may be smaller.
  int64_t tiles_down, tiles_across;
  int64_t scale_stride_down = 1, scale_stride_across = 1;
};

void launch_quantize_tiles(const Gpu& gpu, const QuantizeTiles& problem);

}  // namespace oprack
