// inverse[permute[i]] = i. A repeat is an error, after which a value that never occurs has 0.
#pragma once

#include "oprack/gpu.h"

namespace oprack {

struct Inversion {
  IndexView permute;
  IndexOutput inverse;  // Of the same dtype.
  int64_t count;
  ErrorSink bad_index;  // The position, the value and `count`.
  ErrorSink repeat;     // The value.

  // The place for `i`, or -1.
  OPRACK_HOST_DEVICE int64_t target(int64_t i) const {
    const int64_t value = permute[i];
    if (in_range(value, count)) return value;
    bad_index.report(i, value, count);
    return -1;
  }
};

void launch_inversion(const Gpu& gpu, const Inversion& inversion);

}  // namespace oprack
