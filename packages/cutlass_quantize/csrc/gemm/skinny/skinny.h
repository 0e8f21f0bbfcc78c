// The GEMM of at most 16 bf16 tokens and INT4 weights. These go straight from memory to the
// registers of mma.sync, and only x passes through shared memory.
#pragma once

#include "gemm/gemm.h"
#include "gemm/skinny/skinny_plan.h"

namespace oprack {

// The scales are bf16. Their rows, and those of x, w and the output, start on 16-byte boundaries.
void launch_skinny_gemm(const Gpu& gpu, const Gemm& problem, const SkinnyPlan& plan);

}  // namespace oprack
