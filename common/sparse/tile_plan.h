// How the sparse kernels divide their work on a GPU.
#pragma once

#include "oprack/basics.h"

namespace oprack {

inline constexpr int kBlockThreads = 256;

// The units of output that a block takes: `most`, unless the GPU would then stand partly idle.
inline int plan_tile_units(int64_t units, int most, int sm_count) {
  return clamp(round_up(ceil_div(units, 4 * sm_count), kBlockThreads), kBlockThreads, most);
}

// The lanes that share a run of about `length` elements, so that each gets up to `per_lane`.
inline int plan_lanes(int64_t length, int per_lane) {
  return power_of_two_within(ceil_div(length, per_lane), 1, kWarp);
}

}  // namespace oprack
