// The row quantizer, for the ops that are made of it.
#pragma once

#include "oprack/ops/call.h"

namespace oprack {

// Writes the results of `quantize_fp8_per_row`. `codes` is contiguous.
void quantize_rows(Call& call, const Tensor& input, const OptionalTensor& scale_ub,
                   const Tensor& codes, float* scales);

}  // namespace oprack
