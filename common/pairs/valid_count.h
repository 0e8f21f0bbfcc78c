// `valid_token_count`: how many leading rows take part, read on the device.
#pragma once

#include "oprack/error_record.h"

namespace oprack {

struct ValidCount {
  IndexView given;  // One element, or no data if all rows take part.
  int64_t all;
  ErrorSink negative;

  // Rows from this one on are skipped: their indices may hold anything, and their outputs are
  // zeros.
  OPRACK_HOST_DEVICE int64_t get() const {
    if (given.data == nullptr) return all;
    const int64_t count = given[0];
    if (count < 0) negative.report(count);
    return clamp(count, 0, all);
  }
};

}  // namespace oprack
