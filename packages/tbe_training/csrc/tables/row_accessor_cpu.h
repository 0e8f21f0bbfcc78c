// How CPU kernels read the rows of each accessor.
#pragma once

#include "tables/floats_cpu.h"
#include "tables/row_accessor.h"

namespace oprack {

// Calls `body(column, value)` for each value of a row.
template <typename Body>
void read_row(const DirectRows& rows, const char* row, int64_t width, const Body& body) {
  read_row(row, rows.dtype, width, body);
}

// Adds each row, times its factor, to `sum`.
inline void add_rows(const DirectRows& rows, float* sum, std::span<const Addend> addends,
                     int64_t width) {
  add_rows(sum, addends, rows.dtype, width, [](float value) { return value; });
}

}  // namespace oprack
