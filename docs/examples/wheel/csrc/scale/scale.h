// output[i] = input[i] * factor.
#pragma once

#include "oprack/floats.h"
#include "oprack/gpu.h"

namespace oprack {

struct Scale {
  const void* input;
  void* output;
  int64_t count;
  DType dtype;
  float factor;

  OPRACK_HOST_DEVICE void operator()(int64_t i) const {
    store_float(output, i, dtype, load_float(input, i, dtype) * factor);
  }
};

void launch_scale(const Gpu& gpu, const Scale& problem);

}  // namespace oprack
