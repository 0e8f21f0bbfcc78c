#pragma once

#include "oprack/basics.h"

namespace oprack {

// A row is cut into chunks of `lanes` x `per_lane` vectors, each moved by `lanes` threads.
struct GatherPlan {
  int lanes;
  int64_t chunks_per_row;
  bool chunk_major;  // Finish one chunk of every row before starting on the next.

  struct Place {
    int64_t chunk, row_block;
  };
  // What `block` works on, in a grid of `row_blocks` x `chunks_per_row`.
  OPRACK_HOST_DEVICE Place locate(unsigned block, unsigned row_blocks) const {
    const unsigned chunks = chunks_per_row;
    return {chunk_major ? block / row_blocks : block % chunks,
            chunk_major ? block % row_blocks : block / chunks};
  }
};

// When tokens are read several times, going chunk by chunk keeps their bytes in L2 meanwhile:
// on Hopper 28% quicker at top-8, but 5% slower at top-1.
inline GatherPlan plan_gather(int64_t pairs, int64_t tokens, int64_t vectors_per_row,
                              int per_lane) {
  const int lanes = power_of_two_within(ceil_div(vectors_per_row, per_lane), 1, kWarp);
  return {lanes, ceil_div(vectors_per_row, lanes * per_lane), pairs > tokens};
}

// How many pairs a block writes. Above 1, the pairs are taken in the order of their tokens, and the
// block reads each token once for all of its pairs. That costs a launch, which is wasted while L2
// would serve the repeated reads anyway.
inline int plan_quantized_run(int64_t pairs, int64_t tokens, int64_t row_bytes) {
  if (pairs < 2 * tokens || tokens * row_bytes < (8 << 20)) return 1;
  return clamp(ceil_div(pairs, tokens), 2, kWarp);
}

}  // namespace oprack
