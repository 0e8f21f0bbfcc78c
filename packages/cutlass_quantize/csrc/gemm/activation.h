// What stands between an expert's two projections: f(gate) * (up + offset), or f alone.
#pragma once

#include <cmath>

#include "oprack/silu.h"

namespace oprack {

// In the order of ACTIVATIONS in experts.py.
enum class Function { kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kClampedSilu, kSoftcappedSilu };
inline constexpr int kFunctionCount = int(Function::kSoftcappedSilu) + 1;

struct ValueAndSlope {
  float value, slope;
};

// Each comparison lets NaN through. A slope that nobody reads costs nothing.
struct Activation {
  Function function = Function::kSilu;
  bool gated = false;
  float gate_limit = INFINITY, up_limit = INFINITY;
  float alpha = 1, up_offset = 0;

  // Most models have this one.
  OPRACK_HOST_DEVICE bool is_swiglu() const {
    return function == Function::kSilu && gated && gate_limit == INFINITY && up_limit == INFINITY &&
           alpha == 1 && up_offset == 0;
  }

  template <Function kFunction>
  OPRACK_HOST_DEVICE ValueAndSlope of_gate(float x) const {
    if constexpr (kFunction == Function::kSoftcappedSilu) {
      const auto [capped, slope] = softcapped(x, gate_limit);
      const float s = quick_sigmoid(alpha * x);
      return {capped * s, s * (slope + capped * alpha * (1 - s))};
    } else if constexpr (kFunction == Function::kClampedSilu) {
      const ValueAndSlope y = unlimited<Function::kSilu>(x);
      return y.value > gate_limit ? ValueAndSlope{gate_limit, 0} : y;
    } else {
      const ValueAndSlope y = unlimited<kFunction>(x > gate_limit ? gate_limit : x);
      return {y.value, x > gate_limit ? 0 : y.slope};
    }
  }

  template <Function kFunction>
  OPRACK_HOST_DEVICE ValueAndSlope of_up(float x) const {
    ValueAndSlope y{x, 1};
    if constexpr (kFunction == Function::kSoftcappedSilu) {
      y = softcapped(x, up_limit);
    } else if (fabsf(x) > up_limit) {
      y = {copysignf(up_limit, x), 0};
    }
    return {y.value + up_offset, y.slope};
  }

  template <Function kFunction>
  OPRACK_HOST_DEVICE float apply(float gate, float up) const {
    return of_gate<kFunction>(gate).value * (gated ? of_up<kFunction>(up).value : 1);
  }

  // Calls `body.operator()<kFunction>()`.
  template <int kIndex = 0, typename Body>
  OPRACK_HOST_DEVICE void dispatch(const Body& body) const {
    if constexpr (kIndex + 1 < kFunctionCount) {
      if (function != Function(kIndex)) return dispatch<kIndex + 1>(body);
    }
    body.template operator()<Function(kIndex)>();
  }

 private:
  OPRACK_HOST_DEVICE static ValueAndSlope softcapped(float x, float limit) {
    if (limit == INFINITY) return {x, 1};
    const float t = tanhf(x / limit);
    return {limit * t, 1 - t * t};
  }

  template <Function kFunction>
  OPRACK_HOST_DEVICE ValueAndSlope unlimited(float x) const {
    if constexpr (kFunction == Function::kRelu || kFunction == Function::kRelu2) {
      const float y = x <= 0 ? 0 : x;
      if (kFunction == Function::kRelu2) return {y * y, 2 * y};
      return {y, x <= 0 ? 0.0f : 1.0f};
    } else if constexpr (kFunction == Function::kGelu) {
      const float below = 0.5f * (1 + erff(x * 0.70710678f));
      return {x * below, below + x * 0.39894228f * expf(-0.5f * x * x)};
    } else if constexpr (kFunction == Function::kGeluTanh) {  // 1 + tanh(y) is 2 sigmoid(2y).
      constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
      const float s = quick_sigmoid(x * (kLinear + kCubic * x * x));
      return {x * s, s + x * s * (1 - s) * (kLinear + 3 * kCubic * x * x)};
    } else {
      const float s = quick_sigmoid(alpha * x);
      return {x * s, s + x * s * (1 - s) * alpha};
    }
  }
};

}  // namespace oprack
