// Rowwise FP8 quantization: scale = max(min(amax, limit) / MAX, 1 / (512 MAX)), q = x / scale.
#pragma once

#include "oprack/gpu.h"

namespace oprack {

struct QuantizeRows {
  Matrix input;
  const float* amax_limit;  // One element, or null.
  uint8_t* output;          // Contiguous.
  float* scales;
  DType input_dtype, output_dtype;

  OPRACK_HOST_DEVICE float fp8_max() const {
    return output_dtype == DType::kE4M3 ? 448.0f : 57344.0f;
  }
  OPRACK_HOST_DEVICE float scale_for(float amax) const {
    if (amax_limit != nullptr && *amax_limit < amax) amax = *amax_limit;
    const float scale = amax / fp8_max();
    const float least = 1.0f / (512.0f * fp8_max());
    return scale > least ? scale : least;
  }
};

struct QuantizePlan {
  int threads_per_row;
  int held;  // Vectors that a thread keeps in registers between the two passes over its row.
  int threads;
};

// On Hopper, 8 vectors a thread is 4% quicker than 4 on many rows of 8192, and slower on 1024.
inline QuantizePlan plan_quantize(int64_t rows, int64_t vectors_per_row, int sm_count) {
  const int held = vectors_per_row > 4096 || (vectors_per_row >= 1024 && rows >= sm_count) ? 8 : 4;
  const int threads_per_row = power_of_two_within(ceil_div(vectors_per_row, held), 1, 1024);
  return {threads_per_row, held, std::max(threads_per_row, 128)};
}

void launch_quantize_rows(const Gpu& gpu, const QuantizeRows& problem);

}  // namespace oprack
