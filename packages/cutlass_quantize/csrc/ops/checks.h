// Checks that several of this wheel's ops make.
#pragma once

#include "oprack/ops/call.h"

namespace oprack {

inline DType check_float_rows(const Call& call, const Tensor& input, const char* name) {
  const DType dtype = call.check_float(input, name);
  call.check(input.dim() >= 1, name, " must have at least one dimension");
  return dtype;
}

inline void check_positive(const Call& call, int64_t value, const char* name) {
  call.check(value > 0, name, " must be positive, but is ", value);
}

inline void check_size(const Call& call, int64_t value, const char* name) {
  call.check(in_range(value, INT32_MAX - 255), name, " is ", value,
             ", but must be from 0 to 2^31 - 257");
}

inline void check_shape(const Call& call, const Tensor& tensor, const char* name, Sizes sizes) {
  if (tensor.sizes().equals(sizes)) return;
  std::string wanted;
  for (int64_t size : sizes) wanted += (wanted.empty() ? "" : ", ") + std::to_string(size);
  call.check(false, name, " must have shape [", wanted, "], but has shape ", ShapeOf{tensor});
}

inline void refuse(const Call& call, bool option, const char* name) {
  call.check(!option, name, "=True is not supported");
}

}  // namespace oprack
