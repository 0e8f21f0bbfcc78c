// One batch of ids, and how bad offsets are read. The forward and the backward, on both devices,
// go through these same functions and never change the inputs.
#pragma once

#include "lookup/tables.h"

namespace oprack {

enum class Pooling { kSum, kMean, kNone };

// What becomes of the ids past the last offset.
enum class Rest {
  kLastBag,              // As in FBGEMM's bounds check.
  kLastBagUnlessPadded,  // They are in no bag if the first of them is kPaddingId.
  kNoBag
};

struct Bag {
  int64_t begin, end;
  bool repaired;
};

// The bags of one feature from one rank. Only a variable batch has more than one rank.
struct Slice {
  int64_t first_bag;
  int64_t first_output;
};

// Bags are numbered by feature, then rank, then sample.
struct Batch {
  IndexView indices, offsets;
  const float* sample_weights;  // Or null.
  int64_t bags, lookups;
  int64_t size;         // The bags of a slice; if they vary, of the largest.
  const Slice* slices;  // Null unless they vary. One more marks the end.
  uint32_t slice_count, ranks;
  Pooling pooling;
  Rest rest;

  OPRACK_HOST_DEVICE bool last_bag_takes_rest() const {
    if (rest != Rest::kLastBagUnlessPadded) return rest == Rest::kLastBag;
    const int64_t last = offsets[bags];
    return !in_range(last, lookups) || indices[last] != kPaddingId;
  }

  OPRACK_HOST_DEVICE Bag bag(int64_t i) const {
    const Range given = range_at(offsets, i);
    const uint64_t low = given.begin, high = given.end, most = lookups;
    if (low <= high && (i + 1 < bags ? high <= most : high == most)) [[likely]] {
      return {given.begin, given.end, false};
    }
    const int64_t begin = clamp(given.begin, 0, lookups);
    const int64_t end =
        i + 1 == bags && last_bag_takes_rest() ? lookups : clamp(given.end, begin, lookups);
    return {begin, end, begin != given.begin || end != given.end};
  }

  // The factor between a bag's sum and its output.
  OPRACK_HOST_DEVICE float scale(const Bag& b) const {
    return pooling == Pooling::kMean && b.end > b.begin ? 1.0f / static_cast<float>(b.end - b.begin)
                                                        : 1.0f;
  }
  OPRACK_HOST_DEVICE float scale_of(int64_t number) const {
    return pooling == Pooling::kMean ? scale(bag(number)) : 1.0f;
  }
  OPRACK_HOST_DEVICE float sample_weight(int64_t position) const {
    return sample_weights ? sample_weights[position] : 1.0f;
  }

  // Slices.

  OPRACK_HOST_DEVICE int64_t first_bag(int64_t slice) const {
    return slices ? slices[slice].first_bag : slice * size;
  }
  OPRACK_HOST_DEVICE uint32_t slice_of(uint32_t bag) const {
    if (!slices) return bag / static_cast<uint32_t>(size);
    uint32_t low = 0;
    for (uint32_t span = slice_count; span > 1; span -= span / 2) {
      if (slices[low + span / 2].first_bag <= bag) low += span / 2;
    }
    return low;
  }
  OPRACK_HOST_DEVICE uint32_t feature_of(uint32_t slice) const {
    return slices ? slice / ranks : slice;
  }
  // Where a bag starts in a pooled output, or its gradient, whose rows are `stride` apart.
  OPRACK_HOST_DEVICE int64_t output_of(int64_t bag, uint32_t slice, const Feature& feature,
                                       int64_t stride) const {
    const int64_t sample = bag - first_bag(slice);
    return slices ? slices[slice].first_output + sample * feature.width
                  : sample * stride + feature.first_column;
  }

  // Owners. Decreasing offsets put a position into several bags. It belongs to the one that a
  // bisection finds, which never decreases with the position: so each bag owns one range.

  OPRACK_HOST_DEVICE Range owned() const {
    const int64_t begin = clamp(offsets[0], 0, lookups);
    return {begin,
            bags > 0 && last_bag_takes_rest() ? lookups : clamp(offsets[bags], begin, lookups)};
  }

  OPRACK_HOST_DEVICE int levels() const {
    return bags > 1 ? std::bit_width(static_cast<uint32_t>(bags - 1)) : 0;
  }

  // For an owned position.
  OPRACK_HOST_DEVICE uint32_t owner_of(int64_t position) const {
    uint32_t low = 0;
    for (uint32_t step = (uint64_t{1} << levels()) / 2; step > 0; step /= 2) {
      if (low + step < bags && offsets[low + step] <= position) low += step;
    }
    return low;
  }

  // The offset that the bisection tests at this level on its way to `bag`.
  OPRACK_HOST_DEVICE int64_t split(uint32_t bag, int level) const {
    const uint32_t middle = (bag >> level | 1) << level;
    return middle < bags ? clamp(offsets[middle], 0, lookups) : lookups;
  }

  // Where the range of a bag starts; `bags` gives the end of the last. `splits(level)` is `split`.
  template <typename Splits>
  OPRACK_HOST_DEVICE int64_t first_owned(uint32_t bag, const Splits& splits) const {
    Range range = owned();
    if (bag == bags) return range.end;
    for (int level = levels() - 1; level >= 0; --level) {
      const int64_t middle = clamp(splits(level), range.begin, range.end);
      range = bag >> level & 1 ? Range{middle, range.end} : Range{range.begin, middle};
    }
    return range.begin;
  }
  int64_t first_owned(uint32_t bag) const {
    return first_owned(bag, [&](int level) { return split(bag, level); });
  }
};

}  // namespace oprack
