// out[i] = x[t[i]] * scores[t[i], e[i]].
#pragma once

#include "oprack/gpu.h"
#include "routing.h"

namespace oprack {

// The router's [tokens, experts] scores, with any strides and a float dtype of their own.
struct Scores {
  const void* data;
  int64_t token_stride, expert_stride;
  DType dtype;

  OPRACK_HOST_DEVICE int64_t offset(int64_t token, int64_t expert) const {
    return token * token_stride + expert * expert_stride;
  }
};

struct GatherScale {
  Matrix x;
  DType dtype;
  Scores scores;
  Routing routing;
};

// A row is cut into pieces of `lanes` x `per_lane` vectors, each moved by `lanes` threads.
struct GatherPlan {
  int lanes;
  int64_t pieces_per_row;
  bool piece_major;  // Finish one piece of every row before starting on the next.

  struct Place {
    int64_t piece, row_block;
  };
  // What `block` works on, in a grid of `row_blocks` x `pieces_per_row`.
  OPRACK_HOST_DEVICE Place locate(unsigned block, unsigned row_blocks) const {
    const unsigned pieces = pieces_per_row;
    return {piece_major ? block / row_blocks : block % pieces,
            piece_major ? block % row_blocks : block / pieces};
  }
};

// When tokens are read several times, going piece by piece keeps their bytes in L2 meanwhile:
// on Hopper 28% quicker at top-8, but 5% slower at top-1.
inline GatherPlan plan_gather(int64_t pairs, int64_t tokens, int64_t vectors_per_row,
                              int per_lane) {
  const int lanes = power_of_two_within(ceil_div(vectors_per_row, per_lane), 1, kWarp);
  return {lanes, ceil_div(vectors_per_row, lanes * per_lane), pairs > tokens};
}

void launch_gather_scale(const Gpu& gpu, const GatherScale& problem, void* out);

}  // namespace oprack
