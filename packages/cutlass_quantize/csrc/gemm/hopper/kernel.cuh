// The GEMM for Hopper, on CUTLASS's TMA, barrier and wgmma primitives.
//
// It computes the transposed product w @ x^T. Weights then fill the 64 rows that wgmma demands,
// the side that may come from registers, and tokens take the side that can be narrow. One warp
// loads; one or two warpgroups multiply and write. A block goes on from tile to tile, unless k is
// split over its cluster.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/hopper/epilogue.cuh"
#include "gemm/hopper/factors.cuh"
#include "gemm/hopper/loader.cuh"
#include "gemm/hopper/mainloop.cuh"
#include "gemm/hopper/upconvert.cuh"

namespace oprack {

template <Tile kTile, typename Upconverter = void>
__device__ __forceinline__ void multiply_tiles(const GemmArguments& a, const ClusterPlace& place,
                                               int warp) {
  Mainloop<kTile, Upconverter> mainloop(a, place, warp / kWarpsOfGroup);
  Epilogue<kTile> epilogue(a, place, warp);
  Sums<kTile> sums[kTile.strips()];
  cudaGridDependencySynchronize();
  for (Work work; mainloop.next(work);) {
    mainloop.run(sums, [&] { epilogue.begin(work); });
    epilogue.finish(work, sums);
  }
  epilogue.drain();
}

// Each kind of scale has its own copy of the loop over tiles. A choice within a stage costs 7%, and
// one within that loop leaves ptxas short of registers.
template <Tile kTile, typename Scale>
__device__ __forceinline__ void multiply_int4_tiles(const GemmArguments& a,
                                                    const ClusterPlace& place, int warp) {
  if (kTile.depth() >> a.group_shift <= 1) {
    multiply_tiles<kTile, Upconverter<kTile, Scale, true>>(a, place, warp);
  } else {
    multiply_tiles<kTile, Upconverter<kTile, Scale, false>>(a, place, warp);
  }
}

template <Tile kTile>
__device__ __forceinline__ void prefetch_maps(const GemmArguments& a) {
  cute::prefetch_tma_descriptor(&a.w);
  cute::prefetch_tma_descriptor(&a.x);
  if constexpr (kTile.policies.upconverts()) {
    cute::prefetch_tma_descriptor(&a.scales);
    cute::prefetch_tma_descriptor(&a.zeros);
  }
  if (a.out_is_mapped) cute::prefetch_tma_descriptor(&a.out);
}

// A kernel cannot have a struct as a template argument, so it takes the parts of its tile.
template <Element kX, Element kW, Scaling kScaling, Accumulation kAccumulation, int kChannels,
          int kTokens>
inline constexpr Tile kTileOf{{{kX, kW}, kScaling, kAccumulation}, kChannels, kTokens};

template <Element kX, Element kW, Scaling kScaling, Accumulation kAccumulation, int kChannels,
          int kTokens>
__global__ void __launch_bounds__(
    (kTileOf<kX, kW, kScaling, kAccumulation, kChannels, kTokens>.threads()),
    (kTileOf<kX, kW, kScaling, kAccumulation, kChannels, kTokens>.light() ? 2 : 1))
    gemm_kernel(const __grid_constant__ GemmArguments a) {
  constexpr Tile kTile = kTileOf<kX, kW, kScaling, kAccumulation, kChannels, kTokens>;
  static_assert(kTile.policies.valid());
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0);  // The compiler then knows it uniform.
  const int warpgroup = warp / kWarpsOfGroup;
  const ClusterPlace place(a, kTile.depth());
  const auto start_together = [&] {
    __syncthreads();
    if (a.plan.share != Share::kNothing) meet_cluster();
  };
  // No block may leave while another can still reach into its shared memory.
  const auto leave_together = [&] {
    if (a.plan.cluster() > 1) meet_cluster();
  };

  // A heavy block shares out the 168 registers that each of its threads starts with.
  constexpr int kLoaderRegisters = kTile.has_factors() ? 56 : 40;
  constexpr int kConsumerRegisters = (3 * 168 - kLoaderRegisters) / 2;

  if (warpgroup < kTile.warpgroups()) {
    if (warp == 0 && cute::elect_one_sync()) prefetch_maps<kTile>(a);
    if (warpgroup == 0) Pipeline<kTile>(a, place).initialize(warp);
    start_together();
    if constexpr (kTile.heavy()) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    if constexpr (!kTile.policies.upconverts()) {
      multiply_tiles<kTile>(a, place, warp);
    } else if (a.problem.int4.dtype == DType::kBFloat16) {
      multiply_int4_tiles<kTile, BFloat16>(a, place, warp);
    } else {
      multiply_int4_tiles<kTile, float>(a, place, warp);
    }
    leave_together();
  } else {
    if constexpr (kTile.heavy()) cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
    Loader<kTile> loader(a, place);
    start_together();
    if (warp % kWarpsOfGroup == 0) loader.run();
    if constexpr (kTile.has_factors()) {
      if (warp % kWarpsOfGroup >= 2) FactorLoader<kTile>(a, place, warp % 2).run();
    }
    if (a.plan.split > 1) meet_cluster();  // For `Epilogue::join`.
    leave_together();
  }
}

template <Tile kTile>
const void* gemm_kernel_of() {
  constexpr GemmPolicies kIts = kTile.policies;
  return reinterpret_cast<const void*>(
      &gemm_kernel<kIts.operands.x, kIts.operands.w, kIts.scaling, kIts.accumulation,
                   kTile.channels, kTile.tokens>);
}

}  // namespace oprack
