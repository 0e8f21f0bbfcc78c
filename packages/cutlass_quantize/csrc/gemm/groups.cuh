// Finds a unit of work among groups of rows whose sizes only the GPU knows.
#pragma once

#include "gemm/gemm.h"
#include "oprack/arithmetic.h"
#include "oprack/warp.cuh"

namespace oprack {

struct GroupUnit {
  int group, first_row, rows;
  unsigned unit;  // Among those of the group.
};

// A whole warp uses it. Each lane looks at `kEach` adjacent groups at a time, and none looks back.
template <int kEach>
class GroupScan {
 public:
  // Whether there is such a unit, if a group has `units_of(rows)`. With `checks`, it reports the
  // bad sizes that it meets.
  template <typename UnitsOf>
  __device__ __forceinline__ bool find(const Gemm& p, unsigned unit, const UnitsOf& units_of,
                                       bool checks, GroupUnit& found) {
    const RowGroups& groups = p.groups;
    for (; first_group_ < groups.count; first_group_ += kEach * kWarp) {
      const int first = first_group_ + threadIdx.x % kWarp * kEach;
      int64_t sizes[kEach], held = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        sizes[i] = fetch(groups.sizes, min(first + i, groups.count - 1));
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (first + i >= groups.count) sizes[i] = 0;
        held += clamp(sizes[i], 0, p.m);
      }
      int64_t row = first_row_ + scan_lanes(held) - held;
      int starts[kEach + 1] = {int(clamp(row, 0, p.m))};
      unsigned units = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (checks) groups.check(first + i, sizes[i], row, p.m);
        row += clamp(sizes[i], 0, p.m);
        starts[i + 1] = clamp(row, 0, p.m);
        units += units_of(starts[i + 1] - starts[i]);
      }
      const unsigned end_unit = first_unit_ + scan_lanes(units);
      if (const unsigned reached = __ballot_sync(~0u, unit < end_unit)) {
        GroupUnit own{first, starts[0], starts[1] - starts[0], unit - (end_unit - units)};
#pragma unroll
        for (int i = 1; i < kEach; ++i) {
          if (own.unit < units_of(own.rows)) break;
          own = {first + i, starts[i], starts[i + 1] - starts[i], own.unit - units_of(own.rows)};
        }
        const auto of_owner = [&](auto its) { return __shfl_sync(~0u, its, __ffs(reached) - 1); };
        found = {of_owner(own.group), of_owner(own.first_row), of_owner(own.rows),
                 of_owner(own.unit)};
        return true;
      }
      first_row_ = from_last_lane(starts[kEach]);
      first_unit_ = from_last_lane(end_unit);
    }
    return false;
  }

  // Once `find` has failed, these are the totals of all groups.
  __device__ __forceinline__ int rows_passed() const { return first_row_; }
  __device__ __forceinline__ unsigned units_passed() const { return first_unit_; }

 private:
  unsigned first_unit_ = 0;
  int first_group_ = 0, first_row_ = 0;
};

struct UnitPlace {
  int down, across;
};

// Units go through a band of tokens for each channel, so that both operands are met in L2.
__device__ __forceinline__ UnitPlace place_in_bands(unsigned unit, unsigned down, unsigned across,
                                                    unsigned band) {
  if (down <= 1) return {0, int(unit)};
  const unsigned band_units = band * across, top = unit / band_units * band;
  const unsigned in_band = unit % band_units, height = min(band, down - top);
  return {int(top + in_band % height), int(in_band / height)};
}

}  // namespace oprack
