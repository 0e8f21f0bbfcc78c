// The way into the portable kernels, free of CUDA headers.
#pragma once

#include "gemm/gemm.h"
#include "gemm/portable/tile.h"

namespace oprack::portable {

// The kernel of each of `kTiles`, which tiles.cu enters as the library loads.
inline const void* kernels[kTileCount];

void launch_gemm(const Gpu& gpu, const Gemm& problem, const Plan& plan);

}  // namespace oprack::portable
