// The steps around cuBLAS's product of two slabs.
#pragma once

#include "gemm/gemm.h"

namespace oprack {

// FP8 as contiguous bf16, which is exact without `scales`. Rows are whole, aligned vectors.
void launch_upconvert_fp8(const Gpu& gpu, const Matrix& codes, bool e5m2, RowScales scales,
                          void* out);

// Scales and rounds the contiguous product of these tokens and channels, into the output.
void launch_finish_slab(const Gpu& gpu, const Gemm& problem, const float* product, Range tokens,
                        Range channels);

}  // namespace oprack
