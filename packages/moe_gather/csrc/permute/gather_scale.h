// out[i] = x[t[i]] * scores[t[i], e[i]].
#pragma once

#include "oprack/gpu.h"
#include "routing/routing.h"
#include "routing/scores.h"

namespace oprack {

struct GatherScale {
  Matrix x;
  DType dtype;
  Scores scores;
  Routing routing;
};

void launch_gather_scale(const Gpu& gpu, const GatherScale& problem, void* out);

}  // namespace oprack
