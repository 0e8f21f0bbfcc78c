// Prefix sums along rows.
#pragma once

#include "oprack/gpu.h"
#include "sums/sums.h"

namespace oprack {

// Each output row has `output_width` elements: the input's width, or one more for the total.
struct Scan {
  Matrix input;
  void* output;  // Contiguous.
  int64_t output_width;
  bool inclusive;
  DType dtype;
  ErrorSink overflow;  // Reports the flat output position.
};

void launch_scan(const Gpu& gpu, const Scan& scan);

}  // namespace oprack
