// What every GEMM op comes down to: out = (x @ w^T) * x_scale * w_scale * alpha + bias, in bf16.
#pragma once

#include "gemm/activation.h"
#include "gemm/policies.h"
#include "oprack/floats.h"
#include "oprack/gpu.h"

namespace oprack {

// One factor a row, one for all rows (`step` is 0), or none.
struct RowScales {
  const float* data = nullptr;
  int step = 1;

  OPRACK_HOST_DEVICE float operator[](int64_t row) const { return data ? data[row * step] : 1.0f; }
  RowScales from(int64_t row) const { return {data ? data + row * step : nullptr, step}; }
};

// One factor for each block of `rows` by `depth` values.
struct BlockScales {
  const float* data = nullptr;
  int rows = 1, depth = 1;
  int row_stride = 0, depth_stride = 0;
  int group_stride = 0;  // From one weight matrix to the next.

  OPRACK_HOST_DEVICE int first_of(int row) const { return row / rows * row_stride; }
  OPRACK_HOST_DEVICE int first_of(int group, int row) const {
    return group * group_stride + first_of(row);
  }
};

// weight = q * scale + zero, with one pair for each `size` values of a row. Both are [groups, n],
// for one weight matrix after the other.
struct Int4Groups {
  Matrix scales, zeros;
  DType dtype = DType::kOther;
  int size = 0;
  int count = 0;  // In a row.
};

// How the rows of x are dealt to `count` weight matrices: in turn, `sizes[g]` to each, or evenly.
struct RowGroups {
  int count = 1;
  IndexView sizes;
  ErrorSink bad_size;
  bool zeroes_rest = true;  // Whether rows that belong to no group become zero, or are left alone.
  // The sizes were complete before the previous kernel began its work, and so were `x_rows`.
  bool settled = false;

  // A size below zero counts as zero, and one that runs past the last row is cut there.
  OPRACK_HOST_DEVICE void check(int group, int64_t size, int64_t first_row, int rows) const {
    if (size < 0 || (first_row <= rows && size > rows - first_row)) {
      bad_size.report(group, size, first_row < rows ? rows - first_row : 0);
    }
  }
};

// The activation of a GEMM's results, once those are rounded to bf16.
struct Activated {
  Activation activation;
  void* values = nullptr;  // bf16, in rows of `stride` that start on 16-byte boundaries.
  int stride = 0;
  // If given, `values` is e4m3, and this has the scale of each 128 of them, as [blocks, m].
  float* block_scales = nullptr;
};

// Rows of x are called tokens, and rows of w channels.
struct Gemm {
  GemmPolicies policies = kFp8;
  int m = 0, n = 0, k = 0;
  Matrix x, w;  // In bytes: m rows, and `groups.count * n` rows.
  bool x_is_e5m2 = false, w_is_e5m2 = false;
  bool w_is_transposed = false;     // Each group of w is [k, n], as in the experts' backward.
  const int32_t* x_rows = nullptr;  // If given, the row of x and of its scales that each token is.
  void* out = nullptr;              // Contiguous [m, n]. It may be null if there is an activation.
  Activated activated;
  RowGroups groups;
  RowScales x_scale, w_scale;
  float alpha = 1;
  const void* bias = nullptr;  // One value for each row of w.
  DType bias_dtype = DType::kFloat32;
  BlockScales x_blocks, w_blocks;
  Int4Groups int4;

  OPRACK_HOST_DEVICE int x_row(int token) const { return x_rows ? x_rows[token] : token; }
  // With a gate, the first half of the channels are gates, and each has a partner in the second.
  OPRACK_HOST_DEVICE bool gated() const { return activated.activation.gated; }
  OPRACK_HOST_DEVICE int activated_width() const { return n >> gated(); }
  OPRACK_HOST_DEVICE float result(float sum, int64_t row_of_x, int64_t row_of_w) const {
    const float added = bias ? load_float(bias, row_of_w, bias_dtype) : 0;
    return fmaf(sum * x_scale[row_of_x], w_scale[row_of_w] * alpha, added);
  }
  // The columns that share a scale.
  int scaled_columns() const {
    return policies.upconverts() ? int4.size : policies.scales_blocks() ? x_blocks.depth : k;
  }
  bool operands_are_aligned() const {
    return aligned_to(kVectorBytes, x.data, x.stride, w.data, w.stride);
  }
  bool output_is_aligned() const { return aligned_to(kVectorBytes, out, int64_t{n} * 2); }
};

}  // namespace oprack
