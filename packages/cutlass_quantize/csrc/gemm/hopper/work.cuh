// Which tile a block computes next. A unit of work is the one or two tiles of a cluster.
#pragma once

#include "gemm/groups.cuh"
#include "gemm/hopper/arguments.cuh"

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
  __device__ __forceinline__ int rows_in_groups() const { return scan_.rows_passed(); }

 private:
  __device__ __forceinline__ unsigned units_down(unsigned rows) const {
    const unsigned tiles = (rows + kTile.tokens - 1) / kTile.tokens;
    return a_.plan.share == Share::kWeights ? (tiles + 1) / 2 : tiles;
  }
  __device__ __forceinline__ unsigned units_across() const {
    const unsigned tiles = (a_.problem.n + kTile.channels - 1u) / kTile.channels;
    return a_.plan.share == Share::kTokens ? (tiles + 1) / 2 : tiles;
  }

  __device__ __forceinline__ Work place(int group, int first_row, int rows, unsigned unit) const {
    auto [down, across] = place_in_bands(unit, units_down(rows), units_across(), a_.band);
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

  __device__ __forceinline__ bool find_by_sizes(Work& work) {
    const auto units_of = [&](int rows) { return units_down(rows) * units_across(); };
    GroupUnit found;
    if (!scan_.find(a_.problem, unit_, units_of, blockIdx.x == 0, found)) return false;
    work = place(found.group, found.first_row, found.rows, found.unit);
    return true;
  }

  const GemmArguments& a_;
  const int in_pair_;
  unsigned unit_;
  GroupScan<1> scan_;
};

}  // namespace oprack
