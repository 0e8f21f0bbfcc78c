// The steps around a plain fp32 matmul, for the CPU and for whatever the Hopper kernels do not
// take. Each is called for every element of a matrix.
#pragma once

#include <cmath>

#include "gemm/gemm.h"
#include "oprack/floats.h"

namespace oprack {

struct ApplyBlockScales {
  float* values;
  int64_t width;
  BlockScales scales;

  OPRACK_HOST_DEVICE void operator()(int row, int column) const {
    values[row * width + column] *=
        scales.data[scales.first_of(row) + column / scales.depth * scales.depth_stride];
  }
};

// Writes where each group starts, and where the last one ends. Its matrix is 1 by 1.
struct FindGroupStarts {
  RowGroups groups;
  int rows;
  int* starts;

  OPRACK_HOST_DEVICE void operator()(int, int) const {
    int64_t row = starts[0] = 0;
    for (int group = 0; group < groups.count; ++group) {
      const int64_t size = groups.sizes[group];
      groups.check(group, size, row, rows);
      row += clamp(size, 0, rows);
      starts[group + 1] = clamp(row, 0, rows);
    }
  }
};

// Scales and rounds the product of some rows with one group's weights.
struct FinishProduct {
  Gemm gemm;
  const float* product;
  int first_row, group;
  const int* starts;  // If given, rows of other groups are left alone.

  OPRACK_HOST_DEVICE void operator()(int row, int column) const {
    const int64_t token = first_row + row, channel = group * gemm.n + column;
    if (starts && !Range{starts[group], starts[group + 1]}.holds(token)) return;
    const float bias = gemm.bias ? load_float(gemm.bias, channel, gemm.bias_dtype) : 0;
    const float sum = product[int64_t{row} * gemm.n + column];
    static_cast<BFloat16*>(gemm.out)[token * gemm.n + column] =
        fmaf(sum * gemm.x_scale[token], gemm.w_scale[channel] * gemm.alpha, bias);
  }
};

template <typename Step>
void launch_step(const Gpu& gpu, int rows, int width, const Step& step);

}  // namespace oprack
