#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace oprack {

// Rounds to nearest even, and saturates. NaN becomes 0.
inline uint8_t to_int8(float x) {
  return static_cast<int8_t>(std::nearbyint(x == x ? std::clamp(x, -128.0f, 127.0f) : 0));
}

}  // namespace oprack
