// Division and index loads without a branch. On a GPU, a branch between two loads makes the second
// wait for the first.
#pragma once

#include "oprack/basics.h"

namespace oprack {

// Divides by a number that is known ahead, with a multiplication.
struct alignas(16) Divisor {
  struct Result {
    uint64_t quotient, rest;
  };

  uint64_t value, reciprocal;

  Divisor() = default;
  // Nothing may be divided by 0, but it may be stored.
  OPRACK_HOST_DEVICE explicit Divisor(uint64_t by)
      : value(by), reciprocal(by > 1 ? UINT64_MAX / by : UINT64_MAX) {}

  OPRACK_HOST_DEVICE Result divide(uint64_t number) const {
#ifdef __CUDA_ARCH__
    const uint64_t estimate = __umul64hi(number, reciprocal);  // At most 1 too low.
#else
    const uint64_t estimate = static_cast<unsigned __int128>(number) * reciprocal >> 64;
#endif
    const uint64_t rest = number - estimate * value;
    return {estimate + (rest >= value), rest >= value ? rest - value : rest};
  }
};

// `view[i]`.
OPRACK_HOST_DEVICE int64_t fetch(const IndexView& view, int64_t i) {
#ifdef __CUDA_ARCH__
  const int32_t* words = static_cast<const int32_t*>(view.data) + (i << view.wide);
  const int32_t low = words[0], last = words[view.wide];
  return int64_t{last >> (view.wide ? 0 : 31)} << 32 | static_cast<uint32_t>(low);
#else
  return view[i];
#endif
}

}  // namespace oprack
