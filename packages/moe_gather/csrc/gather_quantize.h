// The unrounded rows of gather_scale.h, quantized.
#pragma once

#include "fp8_rows.h"
#include "gather_scale.h"

namespace oprack {

// How many pairs a block writes. Above 1, the pairs are taken in the order of their tokens, and the
// block reads each token once for all of its pairs. That costs a launch, which is wasted while L2
// would serve the repeated reads anyway.
inline int plan_quantized_run(int64_t pairs, int64_t tokens, int64_t row_bytes) {
  if (pairs < 2 * tokens || tokens * row_bytes < (8 << 20)) return 1;
  return clamp(ceil_div(pairs, tokens), 2, kWarp);
}

// `order` lists the pairs, valid ones first, or is null for the order in which they were given.
void launch_gather_quantize(const Gpu& gpu, const GatherScale& problem, const int64_t* order,
                            int run, const Fp8Rows& out);

}  // namespace oprack
