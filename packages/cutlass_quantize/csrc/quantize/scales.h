// The first pass of the quantizers whose scale spans a whole tensor or column: finding it.
#pragma once

#include "oprack/codecs/fp8.h"
#include "oprack/floats.h"
#include "oprack/gpu.h"

namespace oprack {

inline constexpr float kInt8Max = 127;

struct FindScales {
  Matrix input;  // Contiguous.
  DType input_dtype;
  bool by_column = false;
  IndexView counted;  // If given, amax is over so many rows.
  ErrorSink bad_count;
  AmaxLimit limit;
  void* scales;
  DType scale_dtype = DType::kFloat32;  // bf16 scales are for INT8, and fp32 scales for e4m3.

  // A count out of range is reported, and not applied.
  OPRACK_HOST_DEVICE int64_t counted_rows() const {
    if (counted.data == nullptr) return input.rows;
    if (in_range(counted[0], input.rows + 1)) return counted[0];
    bad_count.report(counted[0], input.rows);
    return input.rows;
  }
  OPRACK_HOST_DEVICE void set(int64_t i, float amax) const {
    const bool fp8 = scale_dtype == DType::kFloat32;
    store_float(scales, i, scale_dtype, fp8 ? fp8_scale(amax, limit.get()) : amax / kInt8Max);
  }
};

void find_scales_cpu(const FindScales& problem);
void launch_find_scales(const Gpu& gpu, const FindScales& problem);

}  // namespace oprack
