#pragma once

#include "update.h"

namespace oprack {

// A batch's lookups on the GPU, stably sorted by the row that they train. Those that train none
// come last, with the row `total_rows`.
struct SortedLookups {
  const void* rows;  // uint32, or uint64 if `wide`.
  const uint32_t* bags;
  int64_t count, total_rows;
  bool wide;

  // Positions outside the list have no row either.
  OPRACK_HOST_DEVICE int64_t row(int64_t i) const {
    if (!in_range(i, count)) return total_rows;
    return wide ? static_cast<const int64_t*>(rows)[i] : static_cast<const uint32_t*>(rows)[i];
  }
};

SortedLookups sort_lookups(const Gpu& gpu, const Update& update);

}  // namespace oprack
