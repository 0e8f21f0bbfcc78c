// What the portable kernel is told, and which part of the problem a block and a warp have.
#pragma once

#include "gemm/groups.cuh"
#include "gemm/portable/launch.h"
#include "oprack/arithmetic.h"

namespace oprack::portable {

struct Arguments {
  Gemm problem;
  Divisor group_size;  // The columns of a block or a group of scales.
  int group_shift;     // Its logarithm, unless the tile is general.
  int split_shift;
  unsigned across, band;  // Tiles of channels, and those of tokens that go through them together.
  int prefetched;
  int whole_steps;  // Those before this one consist of aligned vectors.
  bool leaves_room;
};

// Adjacent rows of one weight matrix.
struct Channels {
  int first, count;
};

template <Tile kTile>
struct Place {
  int group = 0;  // Below zero for rows that belong to none.
  int token = 0, tokens = 0;
  int channel = 0;  // With a gate, the tile has these gates and then their partners.
  int part, first_step, end_step;
  int warp_across, warp_along;

  // Touches no global memory.
  __device__ __forceinline__ explicit Place(const Arguments& a) {
    const int64_t steps = ceil_div(a.problem.k, kTile.depth());
    const int warp =
        __shfl_sync(~0u, threadIdx.x / kWarp, 0);  // The compiler then knows it uniform.
    part = blockIdx.x & ((1 << a.split_shift) - 1);
    first_step = steps * part >> a.split_shift;
    end_step = steps * (part + 1) >> a.split_shift;
    warp_across = warp % kTile.warps_across();
    warp_along = warp / kTile.warps_across();
  }

  // The grid has room for any sizes of the groups, so a block may find no tokens.
  __device__ __forceinline__ void find_tile(const Arguments& a) {
    const Gemm& p = a.problem;
    const auto down = [](unsigned rows) { return (rows + kTile.tokens - 1) / kTile.tokens; };
    const auto units_of = [&](int rows) { return down(rows) * a.across; };
    const unsigned unit = blockIdx.x >> a.split_shift;
    GroupUnit found{0, 0, p.m, unit};
    if (GroupScan<4> scan; p.groups.sizes.data) {
      if (!scan.find(p, unit, units_of, blockIdx.x == gridDim.x - 1, found)) {
        const int rest = p.groups.zeroes_rest ? p.m - scan.rows_passed() : 0;
        found = {-1, scan.rows_passed(), rest, unit - scan.units_passed()};
        if (found.unit >= units_of(rest)) return;
      }
    } else if (p.groups.count > 1) {
      const int rows = p.m / p.groups.count, its = unit / units_of(rows);
      found = {its, its * rows, rows, unit - its * units_of(rows)};
    }
    const UnitPlace at = place_in_bands(found.unit, down(found.rows), a.across, a.band);
    group = found.group;
    token = found.first_row + at.down * kTile.tokens;
    tokens = min(found.rows - at.down * kTile.tokens, kTile.tokens);
    channel = at.across * (kTile.channels >> p.gated());
  }

  // From the tile's row `row` to the end of the gates, or of the matrix.
  __device__ __forceinline__ Channels channels_from(const Gemm& p, int row) const {
    const bool partner = p.gated() && row >= kTile.channels / 2;
    const int first = channel + row - partner * (kTile.channels / 2), width = p.activated_width();
    return {min(first, width - 1) + partner * width, width - first};
  }
  __device__ __forceinline__ int warp_row() const { return warp_across * kWarpChannels; }
  __device__ __forceinline__ int warp() const {
    return warp_along * kTile.warps_across() + warp_across;
  }
  __device__ __forceinline__ int step_of(int stage) const {
    return first_step + stage * kTile.warps_along() + warp_along;
  }
};

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
// A quad of lanes has four adjacent channels. Each of its lanes has two tokens of an octet.
__device__ __forceinline__ int quad() { return threadIdx.x % kWarp / 4; }
__device__ __forceinline__ int in_quad() { return threadIdx.x % 4; }

// Where a stage keeps a row's byte. The swizzles put the bytes of one read into different banks.
template <Tile kTile>
__device__ __forceinline__ int w_offset(int warp, int row, int byte) {
  return (warp * kWarpChannels + row) * kTile.w_row_bytes() + byte ^ row / 4 * kVectorBytes;
}

template <Tile kTile>
__device__ __forceinline__ int x_offset(int warp_along, int token, int byte) {
  const int swizzle = !kTile.policies.upconverts()                  ? token % 8
                      : kTile.policies.operands.x == Element::kBf16 ? token % 2 * 4
                                                                    : token % 4 * 2;
  return kTile.x_at() + (warp_along * kTile.tokens + token) * kTile.x_row_bytes() +
         (byte ^ swizzle * kVectorBytes);
}

}  // namespace oprack::portable
