// The tables and one batch of ids, and how bad ids and offsets are read. The forward and the
// backward, on both devices, go through these same functions and never change the inputs.
#pragma once

#include "oprack/errors.h"

namespace oprack {

// One row of the int64 [features, 5] tensor that the Python module builds.
struct Feature {
  int64_t first_weight;  // Of its table, in the flat weights.
  int64_t first_row;     // Of its table, counting the rows of all tables.
  int64_t rows, width;
  int64_t first_column;  // In the pooled output.
};

struct Tables {
  const Feature* features;
  int64_t feature_count;
  int64_t total_width, max_width;
  bool quad_aligned;  // Whether every row is whole, 16-byte aligned groups of four floats.
};

struct Bag {
  int64_t begin, end;
  bool repaired;
};

// Bags are numbered feature by feature: bag = feature * size + sample.
struct Batch {
  IndexView indices, offsets;
  int64_t size, bags, lookups;
  bool mean;
  bool last_bag_takes_rest;  // Whatever the last offset says, as in FBGEMM's bounds check.

  OPRACK_HOST_DEVICE Bag bag(int64_t i) const {
    const int64_t given_begin = offsets[i], given_end = offsets[i + 1];
    const int64_t begin = clamp(given_begin, 0, lookups);
    const int64_t end =
        last_bag_takes_rest && i + 1 == bags ? lookups : clamp(given_end, begin, lookups);
    return {begin, end, begin != given_begin || end != given_end};
  }

  // The bag that holds `indices[position]`, or -1. Where unordered offsets let several claim it,
  // this picks one. Needs at least one bag.
  OPRACK_HOST_DEVICE int64_t bag_of(int64_t position) const {
    uint32_t low = 0;
    for (uint32_t span = bags; span > 1;) {
      const uint32_t half = span / 2;
      if (offsets[low + half] <= position) low += half;
      span -= half;
    }
    const Bag found = bag(low);
    return found.begin <= position && position < found.end ? int64_t{low} : -1;
  }

  // The factor between a bag's sum and its output.
  OPRACK_HOST_DEVICE float scale(const Bag& b) const {
    return mean && b.end > b.begin ? 1.0f / static_cast<float>(b.end - b.begin) : 1.0f;
  }
};

// A bad id reads and trains row 0. A table without rows skips its ids.
OPRACK_HOST_DEVICE int64_t row_for(int64_t id, int64_t rows) { return in_range(id, rows) ? id : 0; }

}  // namespace oprack
