// Lengths to int64 offsets, inside other ops. The lengths come from an object with
//   int64_t load(i), which only reads, so that several calls can be in flight, and
//   int64_t accept(i, loaded), which checks the value and returns what to add.
#pragma once

#include "oprack/arithmetic.h"
#include "oprack/gpu.h"

namespace oprack {

// A length outside [0, limit] counts as 0, so no sum can overflow.
struct Lengths {
  IndexView values;
  int64_t limit;
  ErrorSink bad;  // Reports the position, the value and the limit.

  OPRACK_HOST_DEVICE int64_t load(int64_t i) const { return fetch(values, i); }
  OPRACK_HOST_DEVICE int64_t accept(int64_t i, int64_t length) const {
    if (in_range(length, limit + 1)) return length;
    bad.report(i, length, limit);
    return 0;
  }
};

template <typename Source>
struct PrefixSum {
  Source source;
  int64_t count;
  int64_t* offsets;  // `count` + 1 results. Null skips the sum.
};

}  // namespace oprack
