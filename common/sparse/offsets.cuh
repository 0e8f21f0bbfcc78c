// The GPU side of offsets.h.
#pragma once

#include "sparse/offsets.h"
#include "sparse/tile_sums.cuh"

namespace oprack {
namespace offsets_detail {

inline constexpr int kPerThread = 4;
inline constexpr int kTile = kPerThread * kBlockThreads;

template <typename Source>
OPRACK_HOST_DEVICE int64_t tiles_of(const PrefixSum<Source>& job) {
  return job.offsets == nullptr ? 0 : job.count == 0 ? 1 : ceil_div(job.count, kTile);
}

// A warp takes adjacent lengths, a row of 32 at a time.
template <typename Source>
__device__ __forceinline__ void sum_tile(const PrefixSum<Source>& job, int64_t tile,
                                         TileState* states, uint32_t tag,
                                         int64_t (&warp_sums)[kBlockWarps]) {
  const int lane = threadIdx.x % kWarp;
  if (tile == 0 && threadIdx.x == 0) job.offsets[0] = 0;
  if (job.count == 0) return;
  const int64_t first = tile * kTile + (threadIdx.x - lane) * kPerThread + lane;
  int64_t sums[kPerThread];
#pragma unroll
  for (int k = 0; k < kPerThread; ++k)
    sums[k] = job.source.load(min(first + k * kWarp, job.count - 1));
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const int64_t i = first + k * kWarp;
    sums[k] = i < job.count ? job.source.accept(i, sums[k]) : 0;
  }
  int64_t warp_total = 0;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const int64_t in_row = scan_lanes(sums[k]);
    sums[k] = warp_total + in_row;
    warp_total += from_last_lane(in_row);
  }
  auto [before, total] = scan_block<int64_t>(lane == kWarp - 1 ? warp_total : 0, warp_sums);
  if (tiles_of(job) > 1) before += sum_before_tile(states, tag, tiles_of(job), tile, total);
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    if (first + k * kWarp < job.count) job.offsets[first + k * kWarp + 1] = before + sums[k];
  }
}

template <typename A, typename B>
__global__ void __launch_bounds__(kBlockThreads)
    prefix_sums_kernel(const __grid_constant__ PrefixSum<A> a,
                       const __grid_constant__ PrefixSum<B> b, TileStates look_back) {
  __shared__ int64_t warp_sums[kBlockWarps];
  enter_kernel();
  const int64_t tiles = tiles_of(a);
  if (blockIdx.x < tiles)
    return sum_tile(a, blockIdx.x, look_back.states, look_back.tag, warp_sums);
  sum_tile(b, blockIdx.x - tiles, look_back.states + tile_states_for(tiles), look_back.tag,
           warp_sums);
}

}  // namespace offsets_detail

// Two independent sums share one launch.
template <typename A, typename B = A>
void launch_prefix_sums(const Gpu& gpu, const PrefixSum<A>& a, const PrefixSum<B>& b = {}) {
  using namespace offsets_detail;
  const TileStates look_back =
      take_tile_states(gpu, tile_states_for(tiles_of(a)) + tile_states_for(tiles_of(b)));
  launch(gpu, prefix_sums_kernel<A, B>, tiles_of(a) + tiles_of(b), kBlockThreads, a, b, look_back);
}

}  // namespace oprack
