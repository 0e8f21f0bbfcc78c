// What every GEMM op comes down to: out = (x @ w^T) * x_scale * w_scale * alpha + bias, in bf16.
#pragma once

#include "gemm/policies.h"
#include "oprack/gpu.h"

namespace oprack {

// One factor a row, one for all rows (`step` is 0), or none.
struct RowScales {
  const float* data = nullptr;
  int step = 1;

  OPRACK_HOST_DEVICE float operator[](int64_t row) const { return data ? data[row * step] : 1.0f; }
};

// One factor for each block of `rows` by `depth` values.
struct BlockScales {
  const float* data = nullptr;
  int rows = 1, depth = 1;
  int row_stride = 0, depth_stride = 0;

  OPRACK_HOST_DEVICE int first_of(int row) const { return row / rows * row_stride; }
};

// weight = q * scale + zero, with one pair for each `size` values of a row. Both are [groups, n].
struct Int4Groups {
  Matrix scales, zeros;
  DType dtype = DType::kOther;
  int size = 0;
};

// How the rows of x are dealt to `count` weight matrices: in turn, `sizes[g]` to each, or evenly.
struct RowGroups {
  int count = 1;
  IndexView sizes;
  ErrorSink bad_size;

  // A size below zero counts as zero, and one that runs past the last row is cut there.
  OPRACK_HOST_DEVICE void check(int group, int64_t size, int64_t first_row, int rows) const {
    if (size < 0 || (first_row <= rows && size > rows - first_row)) {
      bad_size.report(group, size, first_row < rows ? rows - first_row : 0);
    }
  }
};

// Rows of x are called tokens, and rows of w channels.
struct Gemm {
  GemmPolicies policies = kFp8;
  int m = 0, n = 0, k = 0;
  Matrix x, w;          // In bytes: m rows, and `groups.count * n` rows.
  void* out = nullptr;  // Contiguous [m, n]. Rows that belong to no group become zero.
  RowGroups groups;
  RowScales x_scale, w_scale;
  float alpha = 1;
  const void* bias = nullptr;  // One value for each row of w.
  DType bias_dtype = DType::kFloat32;
  BlockScales x_blocks, w_blocks;
  Int4Groups int4;

  bool output_is_aligned() const { return aligned_to(kVectorBytes, out, int64_t{n} * 2); }
};

}  // namespace oprack
