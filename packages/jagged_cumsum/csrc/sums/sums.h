// Sums are kept in a wider type, so that integer overflow is seen exactly and floats are rounded
// once.
#pragma once

#include <type_traits>

#include "oprack/basics.h"

namespace oprack {

template <typename T>
using SumOf = std::conditional_t<std::is_same_v<T, int32_t>, int64_t,
                                 std::conditional_t<std::is_same_v<T, int64_t>, __int128, double>>;

template <typename T>
OPRACK_HOST_DEVICE SumOf<T> upconvert(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    return static_cast<float>(value);
  }
}

// An integer sum that does not fit gives 0 and clears `fits`.
template <typename T>
OPRACK_HOST_DEVICE T narrow(SumOf<T> sum, bool& fits) {
  if constexpr (std::is_integral_v<T>) {
    const T value = static_cast<T>(sum);
    fits = value == sum;
    return fits ? value : 0;
  } else {
    fits = true;
    return static_cast<T>(static_cast<float>(sum));
  }
}

}  // namespace oprack
