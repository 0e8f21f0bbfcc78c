// For a sparse gradient: lists the distinct rows, and renames each to its place in that list. An
// update then sums into a compact table, provided that all tables have one width.
#pragma once

#include "sort/sort.h"

namespace oprack {

struct DistinctRows {
  int64_t* rows;  // Spare places repeat the first row, so they name no row that was not looked up.
  int64_t capacity;
  ErrorSink too_many;

  // `seen` counts the rows that start at or before entry i.
  OPRACK_HOST_DEVICE void rename(const SortedLookups& sorted, int64_t i, int64_t seen,
                                 bool starts_row) const {
    if (!sorted.trains(sorted.row(i))) return;
    const bool fits = seen <= capacity;
    if (fits && starts_row) rows[seen - 1] = sorted.row(i);
    sorted.entries[i] = sorted.pack(fits ? seen - 1 : sorted.total_rows, sorted.tag(i));
  }
  OPRACK_HOST_DEVICE void pad(int64_t place, int64_t count) const {
    if (place == 0 && count > capacity) too_many.report(capacity, count);
    if (count <= place && place < capacity) rows[place] = count > 0 ? rows[0] : 0;
  }
};

void launch_list_rows(const Gpu& gpu, const SortedLookups& sorted, const DistinctRows& list);

}  // namespace oprack
