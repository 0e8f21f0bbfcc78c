// Packed INT4 weights as floats: q * scale + zero in fp32, then rounded.
#pragma once

#include <cmath>

#include "gemm/gemm.h"
#include "oprack/floats.h"

namespace oprack {

struct DequantizeInt4 {
  Matrix packed;  // The low nibble holds the even column.
  Int4Groups groups;
  int64_t width;
  void* output;  // Contiguous.
  DType output_dtype;

  // Calls `put(i, value)` for `count` columns of a row, from an even one on.
  template <typename Put>
  OPRACK_HOST_DEVICE void read(int64_t row, int column, int count, Put put) const {
    const uint8_t* bytes = packed.row<uint8_t>(row) + column / 2;
    int group = column / groups.size, end = -(column % groups.size);
    float scale = 0, zero = 0;
    for (int i = 0; i < count; ++i) {
      if (i >= end) {
        scale = load_float(groups.scales.data, group * groups.scales.stride + row, groups.dtype);
        zero = load_float(groups.zeros.data, group * groups.zeros.stride + row, groups.dtype);
        ++group;
        end += groups.size;
      }
      const int q = ((bytes[i / 2] >> i % 2 * 4 & 15) ^ 8) - 8;
      put(i, fmaf(q, scale, zero));
    }
  }
};

void launch_dequantize_int4(const Gpu& gpu, const DequantizeInt4& problem);

}  // namespace oprack
