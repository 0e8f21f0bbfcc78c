// Which kernel runs a GEMM on Hopper, and how its blocks cooperate.
#pragma once

#include "gemm/tile.h"

namespace oprack {

// What two neighbouring blocks fetch once for both.
enum class Share { kNothing, kTokens, kWeights };

struct GemmPlan {
  Tile tile;
  bool ping_pong = false;  // CUTLASS's kernel, which needs no more of a plan.
  Share share = Share::kNothing;
  int split = 1;     // Blocks that each sum a part of k.
  int resident = 1;  // Blocks that fit an SM.
  int blocks = 0;

  constexpr int pair() const { return share == Share::kNothing ? 1 : 2; }
  constexpr int cluster() const { return pair() * split; }
};

struct GemmShape {
  Math math;
  int64_t m, n, k;  // All positive.
  int64_t groups = 1;
  bool uneven = false;         // Only the GPU knows the sizes of the groups.
  bool aligned_output = true;  // Its rows start on 16-byte boundaries.
};

}  // namespace oprack
