#pragma once

#include "sort/distinct_rows.h"

namespace oprack {

inline void list_rows_cpu(const SortedLookups& sorted, const DistinctRows& list) {
  int64_t seen = 0, previous = sorted.total_rows;
  for (int64_t i = 0; i < sorted.count; ++i) {
    const int64_t row = sorted.row(i);
    const bool starts_row = row != previous && sorted.trains(row);
    list.rename(sorted, i, seen += starts_row, starts_row);
    previous = row;
  }
  for (int64_t place = 0; place <= list.capacity; ++place) list.pad(place, seen);
}

}  // namespace oprack
