#pragma once

#include "sparse/tile_plan.h"

namespace oprack {

struct ScanPlan {
  int vectors_per_thread;  // Odd, which keeps shared memory free of bank conflicts.
  int64_t tiles_per_row;   // With one, the scan is a single launch without scratch memory.
};

// Several rows of up to this many results take a few lanes each, and no tiles.
inline constexpr int kShortRow = 512;

// Small tiles spread a short scan over the GPU; large ones keep enough bytes in flight. On an
// H100 the three sizes are the quickest for 2^16, 2^20 and 2^26 int32 values.
inline ScanPlan plan_scan(int64_t rows, int64_t vectors_per_row, int sm_count) {
  const auto with = [&](int vectors) {
    return ScanPlan{vectors, ceil_div(vectors_per_row, kBlockThreads * vectors)};
  };
  if (with(1).tiles_per_row > 1 && with(5).tiles_per_row == 1) return with(5);
  if (with(1).tiles_per_row == 1 || rows * with(1).tiles_per_row <= sm_count) return with(1);
  return with(rows * with(5).tiles_per_row <= 4 * sm_count ? 5 : 11);
}

}  // namespace oprack
