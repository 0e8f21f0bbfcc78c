// What the bindings and CPU kernels of FP8 quantizers share.
#pragma once

#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e5m2.h>

#include "oprack/call.h"
#include "oprack/fp8.h"

namespace oprack {

inline const float* one_float(Call& call, const Tensor& tensor, const char* name) {
  call.check_float(tensor, name);
  call.check_one_element(tensor, name);
  return call.floats(tensor);
}

inline AmaxLimit amax_limit(Call& call, const OptionalTensor& scale_ub) {
  return {scale_ub ? one_float(call, *scale_ub, "scale_ub") : nullptr,
          call.errors("scale_ub is {f}, but must be positive")};
}

// The largest magnitude, ignoring NaN. Only as integers does the compiler compare them in vectors.
template <typename T>
float largest_magnitude(const T* values, int64_t count) {
  constexpr int32_t kInfinity = 0x7f800000;
  int32_t most = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = std::bit_cast<int32_t>(static_cast<float>(values[i])) & INT32_MAX;
    const int32_t number = bits & -(bits <= kInfinity);
    most = number > most ? number : most;
  }
  return std::bit_cast<float>(most);
}

// Rounds to nearest even, and saturates.
inline uint8_t to_fp8(float x, DType format = DType::kE4M3) {
  x = std::clamp(x, -fp8_max(format), fp8_max(format));
  return format == DType::kE5M2 ? torch::headeronly::Float8_e5m2(x).x
                                : torch::headeronly::Float8_e4m3fn(x).x;
}

}  // namespace oprack
