// Single floats of a run-time dtype, for side operands that do not merit a kernel per dtype.
#pragma once

#include "oprack/dispatch.h"

namespace oprack {

OPRACK_HOST_DEVICE float load_float(const void* data, int64_t i, DType dtype) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
  if (dtype == DType::kFloat16) return static_cast<const Half*>(data)[i];
  return static_cast<const BFloat16*>(data)[i];
}

OPRACK_HOST_DEVICE void store_float(void* data, int64_t i, DType dtype, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[i] = value;
  } else if (dtype == DType::kFloat16) {
    static_cast<Half*>(data)[i] = value;
  } else {
    static_cast<BFloat16*>(data)[i] = value;
  }
}

}  // namespace oprack
