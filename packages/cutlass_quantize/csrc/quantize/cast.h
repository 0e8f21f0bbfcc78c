// The second pass of those quantizers, and all of those that are given their scale.
#pragma once

#include "oprack/floats.h"
#include "oprack/gpu.h"
#include "oprack/silu.h"

namespace oprack {

enum CastRule { kFp8ByTensor, kFp8ByColumn, kInt8ByTensor, kInt8OfSiluMul };

constexpr bool gives_int8(CastRule rule) { return rule == kInt8ByTensor || rule == kInt8OfSiluMul; }

struct Cast {
  CastRule rule;
  Matrix input, other;  // The latter is the second factor of silu_mul.
  DType input_dtype;
  uint8_t* output;     // Contiguous.
  const void* scales;  // fp32 for FP8; for INT8 bf16, or null in favour of `host_scale`.
  float host_scale = 0;
  ErrorSink bad_scale;

  // What FP8 rules divide by, and INT8 rules multiply by.
  template <CastRule kRule>
  OPRACK_HOST_DEVICE float factor(int64_t column) const {
    if constexpr (kRule == kFp8ByColumn) return static_cast<const float*>(scales)[column];
    if constexpr (kRule == kFp8ByTensor) {
      const float scale = *static_cast<const float*>(scales);
      if (scale > 0 || scale < 0) return scale;
      bad_scale.report(std::bit_cast<int32_t>(scale));
      return __builtin_huge_valf();
    }
    return 1 / ((scales ? load_float(scales, 0, DType::kBFloat16) : host_scale) + 1e-8f);
  }

  template <CastRule kRule>
  OPRACK_HOST_DEVICE static float rescale(float x, float other, float factor) {
    if constexpr (kRule == kInt8OfSiluMul) x = x * quick_sigmoid(x) * other;
    return gives_int8(kRule) ? x * factor : x / factor;
  }
};

// Calls `body.operator()<kRule>()`.
template <typename Body>
void dispatch_rule(CastRule rule, Body&& body) {
  dispatch_int<kFp8ByTensor, kFp8ByColumn, kInt8ByTensor, kInt8OfSiluMul>(
      rule, [&]<int kRule>() { body.template operator()<CastRule(kRule)>(); });
}

void cast_cpu(const Cast& problem);
void launch_cast(const Gpu& gpu, const Cast& problem);

}  // namespace oprack
