#pragma once

#include "oprack/basics.h"

namespace oprack {

// A lane codes a unit of this many values at a time, which fills whole bytes in every format.
inline constexpr int kUnit = 4;

// A group of 2^`shift` lanes takes a row, and each lane has `slots` units in flight.
struct RowPlan {
  int shift, slots;
};

// Fewer lanes repeat less of the row's own work, but four are needed to read whole cache sectors.
inline RowPlan plan_rows(int64_t width) {
  const int64_t units = ceil_div(width, kUnit);
  const int slots = units <= 8 ? 2 : 4;
  const unsigned lanes = power_of_two_within(ceil_div(units, slots), 1, kWarp);
  return {std::countr_zero(lanes), slots};
}

}  // namespace oprack
