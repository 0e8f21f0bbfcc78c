// The parts of a single-pass scan whose order of additions is fixed. CUB's decoupled look-back
// stops at whichever prefix happens to be ready, so its float results vary between runs; it also
// cannot see overflow, and always takes two launches. Here each tile publishes its total, and adds
// up those of all earlier tiles of its group, one per thread, plus one carry into the group.
#pragma once

#include "oprack/warp.cuh"
#include "sparse/tile_plan.h"
#include "sparse/tile_state.cuh"

namespace oprack {

inline constexpr int kBlockWarps = kBlockThreads / kWarp;

OPRACK_HOST_DEVICE int64_t tile_states_for(int64_t tiles) {
  return tiles > 1 ? tiles + tiles / kBlockThreads : 0;
}

template <typename Sum>
struct BlockSums {
  Sum before_thread, total;
};

// Not cub::BlockScan, which passes 128-bit sums through local memory at every shuffle.
template <typename Sum>
__device__ __forceinline__ BlockSums<Sum> scan_block(Sum value, Sum (&warp_sums)[kBlockWarps]) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  value = scan_lanes(value);
  if (lane == kWarp - 1) warp_sums[warp] = value;
  value = shuffle_up(value, 1);
  __syncthreads();
  BlockSums<Sum> sums{lane > 0 ? value : 0, 0};
#pragma unroll
  for (int w = 0; w < kBlockWarps; ++w) {
    if (w == warp) sums.before_thread += sums.total;
    sums.total += warp_sums[w];
  }
  return sums;
}

// The sum of all tiles before `tile`, for every thread of the block. `totals` has
// `tile_states_for(tiles)` entries.
template <typename Sum>
__device__ Sum sum_before_tile(TileState* totals, uint32_t tag, int64_t tiles, int64_t tile,
                               Sum tile_total) {
  __shared__ Sum warp_sums[kBlockWarps];
  TileState* carries = totals + tiles;
  const int64_t group = tile / kBlockThreads;
  const int place = tile % kBlockThreads;
  if (threadIdx.x == 0) totals[tile].post(tile_total, tag);
  Sum part = 0;
  if (threadIdx.x < place + (group > 0)) {
    part = (threadIdx.x < place ? totals[tile - place + threadIdx.x] : carries[group - 1])
               .template await<Sum>(tag);
  }
  const Sum before = scan_block(part, warp_sums).total;
  if (threadIdx.x == 0 && place == kBlockThreads - 1) carries[group].post(before + tile_total, tag);
  return before;
}

}  // namespace oprack
