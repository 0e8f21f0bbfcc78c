#pragma once

#include "oprack/basics.h"

namespace oprack {

// How many row loads a thread keeps in flight. Unused ones cost registers, and so threads; only
// few, long bags need the depth.
inline int plan_lookup_depth(int64_t lookups, int64_t bags, int64_t threads, int sm_count) {
  if (lookups <= 2 * bags) return lookups <= bags ? 1 : 2;
  return lookups > 4 * bags && threads < 2048 * sm_count ? 8 : 4;
}

// How many vectors of a row each lane reads. With two, a warp takes twice the bags, which halves
// the work that each bag costs however short it is. That needs wide rows, and bags to spare.
inline int plan_lookup_slots(int64_t mean_vectors, int depth) {
  return mean_vectors >= 8 && depth <= 4 ? 2 : 1;
}

// The longest bag that one group of lanes pools. A longer one would still run when the rest of the
// GPU has finished, and gets a whole block from a second kernel. A batch of about one id a bag is
// spared that launch.
inline int64_t plan_longest_bag(int64_t lookups, int64_t bags) {
  const int64_t longest = std::max<int64_t>(256, lookups / 4096);
  return lookups > bags + longest ? longest : lookups;
}

}  // namespace oprack
