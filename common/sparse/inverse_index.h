// The gradient of a selection adds up, for each item, the outputs that picked it. An inverse
// index, from each item to its picks, makes that a gather, in a fixed order and without atomics.
#pragma once

#include "oprack/dispatch.h"
#include "oprack/gpu.h"

namespace oprack {

inline constexpr int64_t kMaxPicks = UINT32_MAX;  // Of picks, and of items.

// Item i was picked by `picks[starts[i]]` up to `picks[starts[i + 1] - 1]`, in rising order.
struct InverseIndex {
  const uint32_t* starts;
  const uint32_t* picks;
};

// `item_of` holds each pick's item, or `items` for none. It is overwritten.
InverseIndex invert_index(const Gpu& gpu, uint32_t* item_of, int64_t count, int64_t items);

}  // namespace oprack
