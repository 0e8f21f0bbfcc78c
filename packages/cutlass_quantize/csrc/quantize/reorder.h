// Puts a layer's input into the order of its weight's columns, as GPTQ's `desc_act` needs.
#pragma once

#include "oprack/gpu.h"

namespace oprack {

// Of 16-bit values. A job takes one column of up to `kRows` rows.
struct ReorderColumns {
  static constexpr int kRows = 4;
  Matrix input;
  IndexView order;
  uint16_t* output;  // Contiguous.
  ErrorSink bad_column;

  int64_t jobs() const { return ceil_div(input.rows, kRows) * input.width; }

  OPRACK_HOST_DEVICE void operator()(int64_t job) const {
    const int64_t first = job / input.width * kRows, column = job % input.width;
    const int64_t source = order[column];
    const bool exists = in_range(source, input.width);
    if (!exists) bad_column.report(column, source, input.width);
    uint16_t values[kRows];
    for (int i = 0; i < kRows; ++i) {
      values[i] = exists && first + i < input.rows ? input.row<uint16_t>(first + i)[source] : 0;
    }
    for (int i = 0; i < kRows; ++i) {
      if (first + i < input.rows) output[(first + i) * input.width + column] = values[i];
    }
  }
};

void launch_reorder_columns(const Gpu& gpu, const ReorderColumns& problem);

}  // namespace oprack
