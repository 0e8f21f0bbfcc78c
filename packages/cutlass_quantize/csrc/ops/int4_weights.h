// Checked INT4 weights, as the bindings pass them around.
#pragma once

#include "gemm/gemm.h"
#include "oprack/ops/call.h"

namespace oprack {

struct Int4Weights {
  struct Names {
    const char *packed, *scales, *zeros;
  };

  Tensor packed, scales, zeros;
  int64_t width, group_size;

  // Without a `group_size`, the groups of a row must be equal. With a `rank` of 3, all three
  // tensors have one more dimension in front, for experts.
  Int4Weights(const Call& call, const Names& names, const Tensor& packed, const Tensor& scales,
              const Tensor& zeros, int64_t width, std::optional<int64_t> group_size, int rank = 2);

  // `rows_of(tensor)` gives the Matrix of the scales, and of the zeros.
  template <typename RowsOf>
  Int4Groups groups(const RowsOf& rows_of) const {
    return {rows_of(scales), rows_of(zeros), to_dtype(scales.scalar_type()),
            static_cast<int>(group_size), static_cast<int>(ceil_div(width, group_size))};
  }

  Tensor dequantized(Call& call, ScalarType dtype, int64_t expert = 0) const;
  // Fills the contiguous `output` with rows from `first` on.
  void dequantize(Call& call, const Tensor& output, int64_t expert, int64_t first) const;
};

}  // namespace oprack
