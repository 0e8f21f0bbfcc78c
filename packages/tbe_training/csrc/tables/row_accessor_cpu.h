// How CPU kernels read the rows of each accessor.
#pragma once

#include "lookup/floats_cpu.h"
#include "tables/row_accessor.h"

namespace oprack {

// Calls `body(column, value)` for each value of a row.
template <typename Body>
void read_row(const DirectRows& rows, const char* row, int64_t width, const Body& body) {
  read_row(row, rows.dtype, width, body);
}

// These two are for lookup/lookup_cpu.h.

inline void add_rows(const DirectRows& rows, const Feature& feature, float* sum,
                     std::span<const Addend> addends) {
  add_rows(sum, addends, rows.dtype, feature.width, [](float value) { return value; });
}

inline void decode_row(const DirectRows& rows, const Feature& feature, float* values,
                       const char* row) {
  read_row(rows, row, feature.width, [&](int64_t c, float value) { values[c] = value; });
}

}  // namespace oprack
