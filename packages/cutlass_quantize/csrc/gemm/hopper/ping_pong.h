#pragma once

#include "gemm/gemm.h"

namespace oprack {

// For `kFp8` with one group, an fp32 bias or none, and `alpha` only in place of `w_scale`.
// Rows of x, w and the output must start on 16-byte boundaries.
void launch_ping_pong(const Gpu& gpu, const Gemm& problem);

}  // namespace oprack
