// Instantiates the kernels of tile.h. So that several cores can share the work, the build compiles
// this file OPRACK_PARTS times, each with another OPRACK_PART.
#include "gemm/launch.cuh"
#include "gemm/portable/kernel.cuh"

namespace oprack::portable {
namespace {

[[maybe_unused]] const bool entered = enter_kernels<OPRACK_PART, OPRACK_PARTS>(
    kernels, [](auto index) { return gemm_kernel_of<kTiles[index()]>(); });

}  // namespace
}  // namespace oprack::portable
