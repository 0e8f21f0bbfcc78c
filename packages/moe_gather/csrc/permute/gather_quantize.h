// The unrounded rows of gather_scale.h, quantized.
#pragma once

#include "oprack/codecs/fp8.h"
#include "permute/gather_scale.h"

namespace oprack {

// `order` lists the pairs, valid ones first, or is null for the order in which they were given.
void launch_gather_quantize(const Gpu& gpu, const GatherScale& problem, const int64_t* order,
                            int run, const Fp8Rows& out);

}  // namespace oprack
