#pragma once

#include <vector>

#include "lookup/lanes.h"

namespace oprack {

// On the GPU, `lanes` threads hold a row in registers, `slots` vectors each, and take a chunk of
// `chunk` lookups. With 0 slots a row is too wide for that, and a block of `lanes` streams it.
struct UpdatePlan {
  int lanes, slots, chunk, tile;
};

inline constexpr int kUpdateThreads = 256;
inline constexpr int kMostTile = 512, kMostStreamedTile = 128;

inline UpdatePlan plan_update(int64_t max_width, bool vectorized, int64_t lookups) {
  constexpr int kMostSlots = 4, kLeastChunk = 4;
  constexpr int64_t kEnoughTiles = 2048;  // Four waves of an H100.
  const int64_t vectors = vectorized ? max_width / 4 : max_width;
  const int64_t even_tile = lookups / kEnoughTiles;
  if (vectors > kWarp * kMostSlots) {
    const int chunk = power_of_two_within(even_tile / 8, kLeastChunk, kMostStreamedTile);
    return {power_of_two_within(ceil_div(vectors, 2), 128, kUpdateThreads), 0, chunk, chunk};
  }
  const int slots =
      vectorized ? power_of_two_within(ceil_div(vectors, kWarp), 1, kMostSlots) : kMostSlots;
  const int lanes = RowLanes(ceil_div(vectors, slots)).lanes, groups = kUpdateThreads / lanes;
  const int most = std::min(kMostTile / groups, kWarp);  // A chunk's flags fit one word.
  const int chunk = power_of_two_within(even_tile / groups, kLeastChunk, most);
  return {lanes, slots, chunk, chunk * groups};
}

// A narrow row would idle most lanes of a kernel for wide ones. So tables of unlike widths are
// swept in turn, by kernels that skip the other rows. Returns the widest of each sweep.
inline std::vector<int64_t> plan_sweeps(const std::vector<int64_t>& rising_widths,
                                        bool vectorized) {
  const auto kind = [&](int64_t width) {
    return std::min(plan_update(width, vectorized, 0).slots, 2);
  };
  std::vector<int64_t> widest;
  for (const int64_t width : rising_widths) {
    if (!widest.empty() && kind(widest.back()) == kind(width)) widest.pop_back();
    widest.push_back(width);
  }
  return widest;
}

struct Sweep {
  Range widths;
  UpdatePlan plan;
  int64_t tiles;
};

// The GPU's work, and the memory for the two partial sums that each tile can leave.
struct UpdateSchedule {
  std::vector<Sweep> sweeps;
  int64_t partial_bytes = 0;

  UpdateSchedule(const std::vector<int64_t>& rising_widths, bool vectorized, int64_t lookups) {
    for (const int64_t widest : plan_sweeps(rising_widths, vectorized)) {
      const UpdatePlan plan = plan_update(widest, vectorized, lookups);
      const int64_t tiles = ceil_div(lookups, plan.tile);
      sweeps.push_back({{sweeps.empty() ? 0 : sweeps.back().widths.end, widest + 1}, plan, tiles});
      partial_bytes = std::max<int64_t>(partial_bytes, 2 * tiles * widest * sizeof(float));
    }
  }
};

}  // namespace oprack
