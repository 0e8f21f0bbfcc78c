// What a step needs to know that can change between replays of a CUDA graph, and so is in a tensor.
#pragma once

#include <cmath>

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
  // A forward fills these in.
  float first_correction, second_correction;  // 1 / (1 - beta^t)
  float dithers;
  float noise_low, noise_high;  // 16 random bits each.

  OPRACK_HOST_DEVICE uint32_t noise() const {
    return static_cast<uint32_t>(noise_high) << 16 | static_cast<uint32_t>(noise_low);
  }
  // Keeps NaN, as torch.clamp does.
  OPRACK_HOST_DEVICE float clipped(float gradient) const {
    const float capped = gradient > max_gradient ? max_gradient : gradient;
    return capped < -max_gradient ? -max_gradient : capped;
  }
};

inline constexpr int kHyperparameters = sizeof(Hyperparameters) / sizeof(float);

// A backward uses the values of its forward, which takes a snapshot and advances the counters.
struct StepStart {
  const float* values;
  float* snapshot;
  int count;           // kHyperparameters if there is a counter.
  int64_t* step;       // Or null.
  uint64_t* rounding;  // The state of a SplitMix64 generator, or null.

  OPRACK_HOST_DEVICE void run() const {
    for (int i = 0; i < count; ++i) snapshot[i] = values[i];
    Hyperparameters& h = *reinterpret_cast<Hyperparameters*>(snapshot);
    if (step) {
      const float t = ++*step;
      h.first_correction = -1 / expm1f(t * log1pf(-h.one_less_beta1));
      h.second_correction = -1 / expm1f(t * log1pf(-h.one_less_beta2));
    }
    if (rounding) {
      uint64_t bits = *rounding += 0x9e3779b97f4a7c15;
      bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
      bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
      h.dithers = 1;
      h.noise_low = bits >> 32 & 0xffff;
      h.noise_high = bits >> 48;
    }
  }
};

}  // namespace oprack
