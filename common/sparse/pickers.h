// The gradient of a selection adds up, for each item, the outputs that picked it. Grouping the
// picks by item first makes that a gather, in a fixed order and without atomics.
#pragma once

#include <vector>

#include "oprack/dispatch.h"
#include "oprack/gpu.h"

namespace oprack {

inline constexpr int64_t kMaxPicks = UINT32_MAX;  // Of picks, and of items.

// Item i was picked by `picks[starts[i]]` up to `picks[starts[i + 1] - 1]`, in rising order.
struct Pickers {
  const uint32_t* starts;
  const uint32_t* picks;
};

// In both, `item_of` holds each pick's item, or `items` for none. This one overwrites it.
Pickers group_pickers(const Gpu& gpu, uint32_t* item_of, int64_t count, int64_t items);

class HostPickers : public Pickers {
 public:
  HostPickers(const uint32_t* item_of, int64_t count, int64_t items)
      : starts_(items + 3), picks_(count) {
    for (int64_t i = 0; i < count; ++i) ++starts_[item_of[i] + int64_t{2}];
    for (size_t i = 1; i < starts_.size(); ++i) starts_[i] += starts_[i - 1];
    for (int64_t i = 0; i < count; ++i) picks_[starts_[item_of[i] + int64_t{1}]++] = i;
    starts = starts_.data();
    picks = picks_.data();
  }
  HostPickers(const HostPickers&) = delete;

  // Sets `width` values of `out` to the sum of `from(pick)` over the item's pickers.
  template <typename T, typename From>
  void add(int64_t item, T* out, int64_t width, const From& from) const {
    const uint32_t first = starts[item], last = starts[item + 1];
    if (last - first == 1) {
      std::copy_n(from(picks[first]), width, out);
      return;
    }
    constexpr int64_t kChunk = 256;
    for (int64_t column = 0; column < width; column += kChunk) {
      const int64_t count = std::min(kChunk, width - column);
      Accumulator<T> sums[kChunk];
      std::fill_n(sums, count, 0);
      for (uint32_t at = first; at < last; ++at) {
        const T* values = from(picks[at]) + column;
        for (int64_t i = 0; i < count; ++i) sums[i] += static_cast<Accumulator<T>>(values[i]);
      }
      std::copy_n(sums, count, out + column);
    }
  }

 private:
  std::vector<uint32_t> starts_, picks_;
};

}  // namespace oprack
