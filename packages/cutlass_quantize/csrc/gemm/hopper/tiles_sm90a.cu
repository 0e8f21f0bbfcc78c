// Instantiates the kernels of gemm/tiles.h. So that several cores can share the work, the build
// compiles this file OPRACK_PARTS times, each with another OPRACK_PART.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // For token counts such as 160.

#include "gemm/hopper/kernel.cuh"
#include "gemm/launch.cuh"

namespace oprack {
namespace {

[[maybe_unused]] const bool entered = enter_kernels<OPRACK_PART, OPRACK_PARTS>(
    gemm_kernels, [](auto index) { return gemm_kernel_of<kTiles[index()]>(); });

}  // namespace
}  // namespace oprack
