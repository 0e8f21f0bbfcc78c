// The quantizers of rows and blocks, for the ops that are made of them. `codes` is contiguous.
#pragma once

#include "oprack/ops/call.h"

namespace oprack {

// Writes the results of `quantize_fp8_per_row`, or INT8 if that is the type of `codes`.
void quantize_rows(Call& call, const Tensor& input, const OptionalTensor& scale_ub,
                   const Tensor& codes, float* scales);

// Writes those of `quantize_fp8_block`. A block is no larger than `x`, and not empty.
void quantize_blocks(Call& call, const Tensor& x, int64_t rows, int64_t width,
                     const OptionalTensor& scale_ub, bool k_major, const Tensor& codes,
                     float* scales);

}  // namespace oprack
