#pragma once

#include <vector>

#include "sparse/inverse_index.h"

namespace oprack {

// `item_of` is as for `invert_index`.
class HostInverseIndex : public InverseIndex {
 public:
  HostInverseIndex(const uint32_t* item_of, int64_t count, int64_t items)
      : starts_(items + 3), picks_(count) {
    for (int64_t i = 0; i < count; ++i) ++starts_[item_of[i] + int64_t{2}];
    for (size_t i = 1; i < starts_.size(); ++i) starts_[i] += starts_[i - 1];
    for (int64_t i = 0; i < count; ++i) picks_[starts_[item_of[i] + int64_t{1}]++] = i;
    starts = starts_.data();
    picks = picks_.data();
  }
  HostInverseIndex(const HostInverseIndex&) = delete;

  // Sets `width` values of `out` to the sum of `from(pick)` over the item's picks.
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
