// What a step needs to know that can change between replays of a CUDA graph, and so is in a tensor.
#pragma once

#include "oprack/basics.h"

namespace oprack {

// All floats, in the order of `Hyperparameters.floats` in _optimizers.py. Zero turns a feature off.
struct Hyperparameters {
  float learning_rate, eps;
  float l2;                              // Weight decay that is added to the gradient.
  float decay;                           // Weight decay that bypasses the optimizer's state.
  float one_less_beta1, one_less_beta2;  // A float near 1 would lose most of their digits.
  float momentum, eta, max_norm;
  float clips, max_gradient;
  float skips_non_finite;  // Off where the result is a gradient, whose owner must see an overflow.
  float loss_scale;        // A GradScaler's, which the gradient is divided by.
  float overflowed;        // The scaled gradient did, so the whole step is skipped.

  // What is not finite becomes NaN, so that clipping hides no overflow.
  OPRACK_HOST_DEVICE float clipped(float gradient) const {
    const float capped = gradient > max_gradient ? max_gradient : gradient;
    return (capped < -max_gradient ? -max_gradient : capped) + 0 * gradient;
  }
};

inline constexpr int kHyperparameters = sizeof(Hyperparameters) / sizeof(float);

}  // namespace oprack
