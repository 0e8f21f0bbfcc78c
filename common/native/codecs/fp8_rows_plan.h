#pragma once

#include "oprack/basics.h"

namespace oprack {

// A block keeps a row in registers between the two passes. What does not fit is read twice.
inline constexpr int kHeldVectors = 4;
inline constexpr int kMaxRowThreads = 512;

inline int plan_row_threads(int64_t vectors_per_row) {
  return clamp(round_up(ceil_div(vectors_per_row, kHeldVectors), kWarp), kWarp, kMaxRowThreads);
}

}  // namespace oprack
