#pragma once

#include "oprack/basics.h"

namespace oprack {

// A GPU block fills this many bytes of each of its rows of one destination.
inline constexpr int kTileBytes = 2048;

// Every block reads the whole plan, so it takes enough rows to dwarf that, unless the GPU would
// then stand partly idle. On an H100, small blocks are otherwise the quicker: 16 KB beats 32 KB by
// 10% for 256 segments.
inline int64_t plan_rows_per_block(int64_t rows, int64_t column_tiles, int64_t row_bytes,
                                   int sm_count, int64_t segments) {
  const int64_t block_bytes = std::max<int64_t>(12 << 10, 32 * segments);
  const int64_t enough = ceil_div(block_bytes * column_tiles, row_bytes);
  const int64_t spread = ceil_div(rows * column_tiles, 4 * sm_count);
  return round_up(clamp(std::min(enough, spread), 1, 4096), 8);
}

// How many of a block's source rows to prefetch: none unless most of their bytes are used, and no
// more than L2 holds for all the blocks that run at once.
inline int64_t plan_prefetched_rows(int64_t column_tiles, int64_t source_bytes, int64_t row_bytes) {
  if (source_bytes == 0 || 7 * source_bytes > 8 * row_bytes || source_bytes > 512 << 10) return 0;
  return std::min<int64_t>((18 << 10) * column_tiles / source_bytes, 4096);
}

inline constexpr int kStageBytes = 23 * 1024;  // Its map, at 4 bytes to 2, must fit 48 KB.

// The rows that a block stages in shared memory, or 0 for a direct copy. Staging takes another
// launch, so it is for large copies, of narrow features, that use most of their source. On an H100
// it gains 12 to 25% for features of 22 bytes, and nothing for 44.
inline int64_t plan_staged_rows(int64_t rows, int64_t segments, int64_t source_bytes,
                                int64_t row_bytes, int64_t tensors) {
  const bool fits = std::max({source_bytes, row_bytes, segments}) <= kStageBytes;
  const bool fills_a_block = source_bytes >= 1024 * tensors;
  const bool pays = rows * row_bytes >= 8 << 20 && row_bytes < 32 * segments;
  if (!fits || !fills_a_block || !pays || 7 * source_bytes > 8 * row_bytes) return 0;
  return kStageBytes / source_bytes;
}

}  // namespace oprack
