// Rows quantized to e4m3: r = 448 / clamp(amax, 1e-12, limit), q = x * r, and scale = 1 / r.
#pragma once

#include "oprack/fp8.h"

namespace oprack {

struct Fp8Rows {
  uint8_t* values;  // Contiguous.
  float* scales;
  int64_t width;
  AmaxLimit limit;
};

// A block keeps a row in registers between the two passes. What does not fit is read twice.
inline constexpr int kHeldVectors = 4;
inline constexpr int kMaxRowThreads = 512;

inline int plan_row_threads(int64_t vectors_per_row) {
  return clamp(round_up(ceil_div(vectors_per_row, kHeldVectors), kWarp), kWarp, kMaxRowThreads);
}

}  // namespace oprack
