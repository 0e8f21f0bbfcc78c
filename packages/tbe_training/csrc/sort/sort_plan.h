#pragma once

#include "oprack/basics.h"

namespace oprack {

// A radix sort's passes. With none, each lookup finds its place by counting the smaller ones in
// its segment: for a small batch, that one launch is quicker.
struct SortPlan {
  int passes, digit_bits;
};

inline SortPlan plan_radix_passes(int64_t max_rows, int64_t total_rows) {
  constexpr int kLeastBits = 8, kMostBits = 11;
  // Besides the rows, there is what `row_of` makes of an id outside its table.
  const uint64_t top = max_rows < 0 ? 2 * static_cast<uint64_t>(total_rows) + 1 : max_rows;
  const int bits = std::max<int>(std::bit_width(top), 1), passes = ceil_div(bits, kMostBits);
  return {passes, std::max<int>(ceil_div(bits, passes), kLeastBits)};
}

inline SortPlan plan_sort(int64_t lookups, int64_t features, int64_t max_rows, int64_t total_rows) {
  // The first limit bounds the cost when one table has all the lookups.
  const bool small = lookups <= 32768 && lookups * lookups / features <= int64_t{1} << 26;
  return small && max_rows >= 0 ? SortPlan{} : plan_radix_passes(max_rows, total_rows);
}

}  // namespace oprack
