// The way into the Hopper kernels, free of CUDA headers.
#pragma once

#include "gemm/gemm.h"
#include "gemm/tiles.h"

namespace oprack {

// The kernel of each of `kTiles`, which tiles_sm90a.cu enters as the library loads.
inline const void* gemm_kernels[kTileCount];

// Rows of x, w and the INT4 scales must start on 16-byte boundaries, and not overlap.
void launch_gemm(const Gpu& gpu, const Gemm& problem, const GemmPlan& plan);

}  // namespace oprack
