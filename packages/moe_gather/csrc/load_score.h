// Apart from gather_scale.h, which `_native` includes and which so cannot use torch's float types.
#pragma once

#include "gather_scale.h"
#include "oprack/floats.h"

namespace oprack {

OPRACK_HOST_DEVICE float load_score(const Scores& scores, int64_t token, int64_t expert) {
  return load_float(scores.data, scores.offset(token, expert), scores.dtype);
}

}  // namespace oprack
