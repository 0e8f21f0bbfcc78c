// Which tile a block computes next. A unit of work is the one or two tiles of a cluster.
#pragma once

#include "gemm/hopper/arguments.cuh"
#include "oprack/warp.cuh"

namespace oprack {

// A whole warp uses it.
template <Tile kTile>
class WorkFinder {
 public:
  __device__ __forceinline__ WorkFinder(const GemmArguments& a, int in_pair)
      : a_(a), in_pair_(in_pair), unit_(blockIdx.x >> (a.pair_shift + a.split_shift)) {}

  // Whether there is another tile.
  __device__ __forceinline__ bool next(Work& work) {
    const bool found = a_.problem.groups.sizes.data ? find_by_sizes(work) : find_evenly(work);
    unit_ += gridDim.x >> (a_.pair_shift + a_.split_shift);
    return found;
  }

  // Once `next` has failed: where the last of the groups with sizes ends.
  __device__ __forceinline__ int rows_in_groups() const { return first_row_; }

 private:
  __device__ __forceinline__ unsigned units_down(unsigned rows) const {
    const unsigned tiles = (rows + kTile.tokens - 1) / kTile.tokens;
    return a_.plan.share == Share::kWeights ? (tiles + 1) / 2 : tiles;
  }
  __device__ __forceinline__ unsigned units_across() const {
    const unsigned tiles = (a_.problem.n + kTile.channels - 1u) / kTile.channels;
    return a_.plan.share == Share::kTokens ? (tiles + 1) / 2 : tiles;
  }

  // Units go through a band of tokens for each channel, so that both operands are met in L2.
  __device__ __forceinline__ Work place(int group, int first_row, int rows, unsigned unit) const {
    int down = 0, across = unit;
    if (units_down(rows) > 1) {
      const unsigned band = a_.band, band_units = band * units_across();
      const unsigned top = unit / band_units * band, in_band = unit % band_units;
      const unsigned height = min(band, units_down(rows) - top);
      down = top + in_band % height, across = in_band / height;
    }
    if (a_.plan.share == Share::kWeights) down = 2 * down + in_pair_;
    if (a_.plan.share == Share::kTokens) across = 2 * across + in_pair_;
    // TMA is slower over a row past the end than over a real one. So the last tile
    // moves back to end with its group, and writes some results a second time, with the same bits.
    int token = down * kTile.tokens, channel = across * kTile.channels;
    if constexpr (kTile.swaps_ab()) {
      channel = min(channel, max(a_.problem.n - kTile.channels, 0));
    } else {
      token = min(token, max(rows - kTile.tokens, 0));
    }
    return {first_row + token, channel, first_row + rows, group * a_.problem.n};
  }

  __device__ __forceinline__ bool find_evenly(Work& work) const {
    const int count = a_.problem.groups.count,
              rows = count > 1 ? a_.problem.m / count : a_.problem.m;
    const unsigned units = units_down(rows) * units_across();
    const int group = count > 1 ? unit_ / units : unit_ >= units;
    work = place(group, group * rows, rows, unit_ - group * units);
    return group < count;
  }

  // Looks at 32 groups at a time, and never back.
  __device__ __forceinline__ bool find_by_sizes(Work& work) {
    const RowGroups& groups = a_.problem.groups;
    const int lane = threadIdx.x % kWarp, m = a_.problem.m;
    for (; first_group_ < groups.count; first_group_ += kWarp) {
      const int group = first_group_ + lane;
      const int64_t size = group < groups.count ? groups.sizes[group] : 0;
      const int64_t held = clamp(size, 0, m), end = first_row_ + scan_lanes(held);
      if (blockIdx.x == 0) groups.check(group, size, end - held, m);
      const int first_row = clamp(end - held, 0, m), rows = clamp(end, 0, m) - first_row;
      const unsigned units = units_down(rows) * units_across();
      const unsigned end_unit = first_unit_ + scan_lanes(units);
      if (const unsigned reached = __ballot_sync(~0u, unit_ < end_unit)) {
        const int owner = __ffs(reached) - 1;
        work =
            place(first_group_ + owner, __shfl_sync(~0u, first_row, owner),
                  __shfl_sync(~0u, rows, owner), unit_ - __shfl_sync(~0u, end_unit - units, owner));
        return true;
      }
      first_row_ = __shfl_sync(~0u, first_row + rows, kWarp - 1);
      first_unit_ = __shfl_sync(~0u, end_unit, kWarp - 1);
    }
    return false;
  }

  const GemmArguments& a_;
  const int in_pair_;
  unsigned unit_, first_unit_ = 0;
  int first_group_ = 0, first_row_ = 0;
};

}  // namespace oprack
