// The way into the Hopper kernels, free of CUDA headers.
#pragma once

#include "gemm/plan.h"

namespace oprack {

// The kernel of one tile. Each has a file in gemm/tiles/.
template <Math kMath, int kChannels, int kTokens>
const void* gemm_kernel_of();

// Rows of x, w and the INT4 scales must start on 16-byte boundaries, and not overlap.
void launch_gemm(const Gpu& gpu, const Gemm& problem, const GemmPlan& plan);

}  // namespace oprack
