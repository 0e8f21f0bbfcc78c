// Instantiates the kernels of gemm/tiles.h. So that several cores can share the work, the build
// compiles this file OPRACK_PARTS times, each with another OPRACK_PART.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // For token counts such as 160.

#include "gemm/hopper/kernel.cuh"

namespace oprack {
namespace {

template <int kIndex>
bool enter_kernels() {
  if constexpr (kIndex < kTileCount) {
    gemm_kernels[kIndex] = gemm_kernel_of<kTiles[kIndex]>();
    enter_kernels<kIndex + OPRACK_PARTS>();
  }
  return true;
}

[[maybe_unused]] const bool entered = enter_kernels<OPRACK_PART>();

}  // namespace
}  // namespace oprack
