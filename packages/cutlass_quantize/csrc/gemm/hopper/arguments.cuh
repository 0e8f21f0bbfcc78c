// What the Hopper kernel is told, and where a block stands in its cluster.
#pragma once

#include <cuda.h>

#include "gemm/hopper/launch.h"

namespace oprack {

struct GemmArguments {
  CUtensorMap x, w, out, scales, zeros;
  Gemm problem;  // If the tile swaps A and B, so are m and n, and x and w, but not the scales.
  GemmPlan plan;
  int stages;
  int x_rows, w_rows;  // That a stage loads. Results for any others are never stored.
  int scale_bytes;     // Of a stage's block or group scales.
  int group_shift;     // Turns a column into the number of its group or block.
  int prefetched;      // Stages of weights to ask of L2 while the previous kernel ends.
  int band;            // Units of tokens that go through all channels together.
  int pair_shift, split_shift;
  uint64_t x_cache_hint, w_cache_hint;
  bool out_is_mapped;
};

struct ClusterPlace {
  int in_pair;  // 0 or 1.
  int part;     // Which part of k this block sums: stages [first_step, end_step).
  int first_step, end_step;

  __device__ __forceinline__ ClusterPlace(const GemmArguments& a, unsigned depth) {
    const int steps = (a.problem.k + depth - 1) / depth;
    in_pair = blockIdx.x & a.pair_shift;
    part = blockIdx.x >> a.pair_shift & (a.plan.split - 1);
    first_step = steps * part >> a.split_shift;
    end_step = steps * (part + 1) >> a.split_shift;
  }
};

// One tile to compute.
struct alignas(16) Work {
  int token, channel;  // Its first.
  int token_end;       // Of its group.
  int first_w_row;     // Of its group; below zero if there is no more work.
};

}  // namespace oprack
