// Puts a layer's input into the order of its weight's columns, as GPTQ's `desc_act` needs.
#pragma once

#include "oprack/gpu.h"

namespace oprack {

// The rows of the result. For experts, each has its expert's order, and may be any row of the
// input.
struct ExpertRows {
  int64_t count = 0;
  const int32_t *experts = nullptr, *sources = nullptr;
};

// Of 16-bit values. A job takes one column of up to `kRows` rows.
struct ReorderColumns {
  static constexpr int kRows = 4;
  Matrix input;
  IndexView order;
  ExpertRows pairs;
  int64_t experts;
  uint16_t* output;  // Contiguous.
  ErrorSink bad_column;

  int64_t jobs() const { return ceil_div(pairs.count, kRows) * input.width; }

  // The input's column, or -1.
  OPRACK_HOST_DEVICE int64_t source(int64_t expert, int64_t column) const {
    if (expert >= experts) return -1;
    const int64_t at = expert * input.width + column, found = order[at];
    if (in_range(found, input.width)) return found;
    bad_column.report(at, found, input.width);
    return -1;
  }

  OPRACK_HOST_DEVICE void operator()(int64_t job) const {
    const int64_t first = job / input.width * kRows, column = job % input.width;
    const int64_t shared = pairs.experts ? -1 : source(0, column);
    uint16_t values[kRows] = {};
    for (int i = 0; i < kRows && first + i < pairs.count; ++i) {
      const int64_t from = pairs.experts ? source(pairs.experts[first + i], column) : shared;
      const int64_t row = pairs.sources ? pairs.sources[first + i] : first + i;
      if (from >= 0) values[i] = input.row<uint16_t>(row)[from];
    }
    for (int i = 0; i < kRows; ++i) {
      if (first + i < pairs.count) output[(first + i) * input.width + column] = values[i];
    }
  }
};

void launch_reorder_columns(const Gpu& gpu, const ReorderColumns& problem);

}  // namespace oprack
