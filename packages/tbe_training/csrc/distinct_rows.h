// For a sparse gradient: lists the distinct rows, and renames each to its place in that list. An
// update then sums into a compact table, provided that all tables have one width.
#pragma once

#include "grouping.h"

namespace oprack {

struct DistinctRows {
  int64_t* rows;  // Spare places repeat the first row, so they name no row that was not looked up.
  int64_t capacity;
  ErrorSink too_many;

  // `seen` counts the rows that start at or before entry i.
  OPRACK_HOST_DEVICE void rename(const GroupedLookups& grouped, int64_t i, int64_t seen,
                                 bool starts_row) const {
    if (!grouped.trains(grouped.row(i))) return;
    const bool fits = seen <= capacity;
    if (fits && starts_row) rows[seen - 1] = grouped.row(i);
    grouped.entries[i] = grouped.pack(fits ? seen - 1 : grouped.total_rows, grouped.tag(i));
  }
  OPRACK_HOST_DEVICE void pad(int64_t place, int64_t count) const {
    if (place == 0 && count > capacity) too_many.report(capacity, count);
    if (count <= place && place < capacity) rows[place] = count > 0 ? rows[0] : 0;
  }
};

inline void list_rows_cpu(const GroupedLookups& grouped, const DistinctRows& list) {
  int64_t seen = 0, previous = grouped.total_rows;
  for (int64_t i = 0; i < grouped.count; ++i) {
    const int64_t row = grouped.row(i);
    const bool starts_row = row != previous && grouped.trains(row);
    list.rename(grouped, i, seen += starts_row, starts_row);
    previous = row;
  }
  for (int64_t place = 0; place <= list.capacity; ++place) list.pad(place, seen);
}

void launch_list_rows(const Gpu& gpu, const GroupedLookups& grouped, const DistinctRows& list);

}  // namespace oprack
