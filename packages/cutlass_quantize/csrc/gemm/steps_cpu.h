// The CPU's steps around a plain fp32 matmul.
#pragma once

#include <cmath>

#include "gemm/gemm.h"
#include "oprack/floats.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"

namespace oprack {

// Calls `step(row, column)` for every element of a matrix.
template <typename Step>
void each_element_cpu(int64_t rows, int width, const Step& step) {
  parallel_each(rows, width, [&](int64_t row) {
    vectorized([&, step] {
      for (int column = 0; column < width; ++column) step(row, column);
    });
  });
}

inline void apply_block_scales_cpu(float* values, int rows, int width, const BlockScales& scales,
                                   int group) {
  each_element_cpu(rows, width, [=](int64_t row, int column) {
    const int block = scales.first_of(group, row) + column / scales.depth * scales.depth_stride;
    values[row * width + column] *= scales.data[block];
  });
}

// Where each group starts, and where the last one ends.
inline std::vector<int64_t> group_starts_cpu(const RowGroups& groups, int rows) {
  std::vector<int64_t> starts(groups.count + 1);
  int64_t row = 0;
  for (int group = 0; group < groups.count; ++group) {
    const int64_t size = groups.sizes.data ? groups.sizes[group] : rows / groups.count;
    groups.check(group, size, row, rows);
    row += clamp(size, 0, rows);
    starts[group + 1] = clamp(row, 0, rows);
  }
  return starts;
}

// Scales and rounds the product of some tokens with one group's weights, into `out`.
inline void finish_product_cpu(const Gemm& p, const float* product, Range tokens, int group,
                               BFloat16* out) {
  each_element_cpu(tokens.size(), p.n, [=](int64_t row, int column) {
    const int64_t at = row * p.n + column;
    out[at] = p.result(product[at], p.x_row(tokens.begin + row), int64_t{group} * p.n + column);
  });
}

inline void activate_cpu(const Gemm& p, const BFloat16* results, Range tokens) {
  const Activated h = p.activated;
  const int n = p.n, width = p.activated_width(), partner = n - width;
  BFloat16* to = static_cast<BFloat16*>(h.values) + tokens.begin * h.stride;
  h.activation.dispatch([&]<Function kFunction>() {
    each_element_cpu(tokens.size(), width, [=](int64_t row, int column) {
      const BFloat16* from = results + row * n + column;
      to[row * h.stride + column] = h.activation.apply<kFunction>(from[0], from[partner]);
    });
  });
}

}  // namespace oprack
