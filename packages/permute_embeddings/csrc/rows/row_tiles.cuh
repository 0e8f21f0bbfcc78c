// Blocks take equal tiles of the targets of row_select.h. The list of matrices travels in the
// kernel's arguments.
#pragma once

#include "oprack/dispatch.h"
#include "oprack/launch.cuh"
#include "rows/row_select.h"
#include "sparse/tile_plan.h"

namespace oprack::row_tiles {

inline constexpr int kPerThread = 4;
inline constexpr int kTile = kPerThread * kBlockThreads;

struct Part {
  RowSelect select;
  int64_t per_row, units;          // Of the target.
  uint32_t first_row, first_pick;  // Counted over all matrices.
  int number, unit_bytes;
  char* run_sums;  // For the gradient.
};

template <int kMost>
struct Parts {
  uint32_t first_tile[kMost];
  Part part[kMost];
  int count;

  __device__ __forceinline__ int of_block() const {
    return last_at_most(first_tile, count, blockIdx.x);
  }
};

// Calls `start(list, blocks)` for as many parts at a time as a launch holds. Short lists take
// less host time.
template <typename Start>
void for_each_launch(const std::vector<Part>& parts, const Start& start) {
  dispatch_int<16, 256>(parts.size() <= 16 ? 16 : 256, [&]<int kMost>() {
    for (size_t next = 0; next < parts.size();) {
      Parts<kMost> list{};
      int64_t tiles = 0;
      for (; next < parts.size() && list.count < kMost; ++next, ++list.count) {
        list.first_tile[list.count] = tiles;
        list.part[list.count] = parts[next];
        tiles += ceil_div(parts[next].units, kTile);
      }
      start(list, tiles);
    }
  });
}

// The row and column of each of a thread's units. Those past the end repeat its last row.
struct Places {
  int64_t row[kPerThread], column[kPerThread];
  bool exists[kPerThread];

  __device__ __forceinline__ Places(const Part& part, int64_t tile, int64_t rows) {
    const int64_t first = tile * kTile + threadIdx.x;
    const int row_step = kBlockThreads / static_cast<int>(min(part.per_row, int64_t{kTile}));
    int64_t r = first / part.per_row, c = first - r * part.per_row;
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) {
      exists[k] = r < rows;
      row[k] = min(r, rows - 1);
      column[k] = c;
      c += kBlockThreads - row_step * part.per_row;
      r += row_step + (c >= part.per_row);
      c -= c >= part.per_row ? part.per_row : 0;
    }
  }
};

// Appends `part` with a target of `rows` rows, unless that is empty.
inline void append(std::vector<Part>& parts, Part part, int64_t rows, int unit_bytes) {
  part.unit_bytes = unit_bytes;
  part.per_row = part.select.row_bytes / unit_bytes;
  part.units = rows * part.per_row;
  if (part.units > 0) parts.push_back(part);
}

}  // namespace oprack::row_tiles
