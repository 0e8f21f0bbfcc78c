// Rows are cut into chunks, each moved by a few lanes, so that wide and narrow rows both fill a
// GPU.
#pragma once

#include "oprack/arithmetic.h"

namespace oprack {

// A chunk has `lanes` x kChunkVectors vectors.
inline constexpr int kChunkVectors = 2;
inline constexpr int kChunkThreads = 128;

struct ChunkPlan {
  int lanes;
  Divisor chunks;  // Of a row. An empty row has one.

  explicit ChunkPlan(int64_t vectors_per_row)
      : lanes(power_of_two_within(ceil_div(vectors_per_row, kChunkVectors), 1, kWarp)),
        chunks(std::max<int64_t>(ceil_div(vectors_per_row, lanes * kChunkVectors), 1)) {}

  int64_t blocks(int64_t rows) const {
    return ceil_div(rows * chunks.value * lanes, kChunkThreads);
  }
};

}  // namespace oprack
