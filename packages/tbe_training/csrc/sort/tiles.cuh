// On the GPU each segment is cut into tiles, one per block.
#pragma once

#include "oprack/launch.cuh"
#include "sort/sort.h"
#include "sort/sort_plan.h"

namespace oprack::sort_by_row {

inline constexpr int kThreads = 256;
inline constexpr int kItems = 16;  // Per thread, in a radix pass.
inline constexpr int kRadixTile = kThreads * kItems;

struct Tile {
  uint32_t begin, size;
  uint32_t segment, segment_begin, segment_end;
};

struct TileRange {
  uint32_t first, count;
};

struct Problem {
  Tables tables;
  Batch batch;
  SortedLookups sorted;
  Tile* tiles;
  TileRange* segments;

  __device__ bool trains(const Tile& tile) const {
    return in_range(tile.segment - int64_t{1}, tables.feature_count);
  }
};

// The result is in `p.sorted.entries`. `spare` is as large, and a whole tile can be read from any
// place in either. `counts` has a word per digit for each tile and each segment.
void launch_radix_passes(const Gpu& gpu, const Problem& p, SortPlan plan, int64_t tiles,
                         uint64_t* spare, uint32_t* counts);

}  // namespace oprack::sort_by_row
