// How the lanes of a warp share out rows.
#pragma once

#include "oprack/basics.h"

namespace oprack {

// A row of `vectors` is held by a group of `lanes`; a wider one is cut into `spans` of a warp each.
struct RowLanes {
  int shift, lanes, spans;

  OPRACK_HOST_DEVICE explicit RowLanes(int vectors, int least = 4) {
    const unsigned wanted = vectors < least ? least : vectors > kWarp ? kWarp : vectors;
#ifdef __CUDA_ARCH__
    shift = 32 - __clz(wanted - 1);
#else
    shift = std::bit_width(wanted - 1);
#endif
    lanes = 1 << shift;
    spans = (vectors + kWarp - 1u) / kWarp;
  }
};

}  // namespace oprack
