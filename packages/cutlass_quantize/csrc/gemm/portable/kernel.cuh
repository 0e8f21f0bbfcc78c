// The GEMM for every GPU from sm_80 on, with cp.async and mma.sync.
//
// Like the Hopper kernel, it computes w @ x^T, so that tokens take the side that can be narrow. A
// block computes one tile. All its warps load, multiply and write.
#pragma once

#include "gemm/portable/epilogue.cuh"
#include "gemm/portable/loader.cuh"
#include "oprack/launch.cuh"

namespace oprack::portable {

// A kernel cannot have a struct as a template argument, so it takes the parts of its tile.
template <Element kX, Element kW, Scaling kScaling, Accumulation kAccumulation, int kChannels,
          int kTokens, bool kGeneral>
__global__ void __launch_bounds__(kThreads, Tile{{}, kChannels, kTokens, kGeneral}.most_resident())
    gemm_kernel(const __grid_constant__ Arguments a) {
  constexpr Tile kTile{{{kX, kW}, kScaling, kAccumulation}, kChannels, kTokens, kGeneral};
  static_assert(kTile.policies.valid() && kTile.stages() >= 3);
  const RowGroups& groups = a.problem.groups;
  const bool starts_early = groups.sizes.data == nullptr || groups.settled;
  Place<kTile> place(a);
  if (!starts_early) wait_for_predecessor();
  place.find_tile(a);
  if (place.tokens == 0) return wait_for_predecessor();
  if (place.group < 0) place.end_step = place.first_step;

  Loader<kTile> loader(a, place);
  if (starts_early) loader.prefetch();
  loader.find_tokens();
  wait_for_predecessor();
  if (a.leaves_room) let_successor_start();

  // The shuffle keeps the compiler from working this out anew for each use.
  const uint32_t first = __shfl_sync(~0u, shared_address(shared_memory()), 0);
  const uint32_t last = first + (kTile.stages() - 1) * kTile.stage_bytes();
#pragma unroll 1
  for (uint32_t at = first; at < last; at += kTile.stage_bytes()) loader.load_next(at);
  const Epilogue<kTile> epilogue(a, place);
  Mainloop<kTile> mainloop(a, place);
  uint32_t at = first, previous = last;
#pragma unroll 1
  for (int step = place.first_step; step < place.end_step; step += kTile.warps_along()) {
    __pipeline_wait_prior(kTile.stages() - 2);
    __syncthreads();
    loader.load_next(previous);
    if (step + place.warp_along < place.end_step) {
      mainloop.add(step + place.warp_along, shared_pointer(at));
    }
    previous = at;
    at = at == last ? first : at + kTile.stage_bytes();
  }
  let_successor_start();
  epilogue.finish(mainloop);
}

template <Tile kTile>
const void* gemm_kernel_of() {
  constexpr GemmPolicies kIts = kTile.policies;
  return reinterpret_cast<const void*>(
      &gemm_kernel<kIts.operands.x, kIts.operands.w, kIts.scaling, kIts.accumulation,
                   kTile.channels, kTile.tokens, kTile.general>);
}

}  // namespace oprack::portable
