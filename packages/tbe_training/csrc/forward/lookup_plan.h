#pragma once

#include "oprack/basics.h"

namespace oprack {

// How many row loads a thread keeps in flight. Unused ones cost registers, and so threads; only
// few, long bags need the depth.
inline int plan_lookup_depth(int64_t lookups, int64_t bags, int64_t threads, int sm_count) {
  if (lookups <= 2 * bags) return lookups <= bags ? 1 : 2;
  return lookups > 4 * bags && threads < 2048 * sm_count ? 8 : 4;
}

}  // namespace oprack
