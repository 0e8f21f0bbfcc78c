// The tables' shapes. Where their rows lie is the business of a row accessor; see lookup.h.
#pragma once

#include "oprack/error_record.h"

namespace oprack {

// One row of the int64 [features, 5] tensor that the Python module builds.
struct Feature {
  // Where its table starts, in the accessor's own units. Training counts all weights and all rows.
  int64_t first_weight, first_row;
  int64_t rows, width;
  int64_t first_column;  // In the pooled output.

  OPRACK_HOST_DEVICE bool shares_table(const Feature& other) const {
    return first_row == other.first_row && rows == other.rows;
  }
};

OPRACK_HOST_DEVICE constexpr int float_bytes(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : 2;
}

struct Tables {
  const Feature* features;
  int64_t feature_count;
  int64_t total_rows, total_width, max_width;
  int64_t width_divisor;  // Divides every width; 1 if the weights are misaligned.
  // The most rows in a table, or -1 unless the features of each table are adjacent.
  int64_t max_rows;
  const char* labels = nullptr;  // Per feature, the name of its table in a message; or null.

  OPRACK_HOST_DEVICE const char* label_of(uint32_t feature) const {
    return labels ? labels + int64_t{feature} * kLabelBytes : nullptr;
  }
};

// An id outside its table reads as zeros and trains nothing. This one is not reported either.
inline constexpr int64_t kPaddingId = -1;

OPRACK_HOST_DEVICE bool is_bad_id(int64_t id, int64_t rows) {
  return !in_range(id, rows) && id != kPaddingId;
}

}  // namespace oprack
