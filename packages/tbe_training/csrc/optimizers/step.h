// The start of an update: it advances the counters, and works out what all its rows share.
#pragma once

#include <cmath>

#include "oprack/gpu.h"
#include "optimizers/hyperparameters.h"

namespace oprack {

struct Step : Hyperparameters {
  float inverse_scale = 1;
  float first_correction = 1, second_correction = 1;  // 1 / (1 - beta^t)
  uint32_t dithers = false, noise = 0;
};

struct StepStart {
  const Hyperparameters* hyperparameters;
  int64_t* count;      // Of past updates, or null.
  uint64_t* rounding;  // The state of a SplitMix64 generator, or null.

  OPRACK_HOST_DEVICE Step next() const {
    Step step{*hyperparameters};
    if (step.loss_scale != 0) step.inverse_scale = 1 / step.loss_scale;
    if (step.overflowed) step.inverse_scale = NAN;  // So every row is skipped, with no other test.
    if (count) {
      const float t = *count + 1;
      step.first_correction = -1 / expm1f(t * log1pf(-step.one_less_beta1));
      step.second_correction = -1 / expm1f(t * log1pf(-step.one_less_beta2));
    }
    if (rounding) {
      uint64_t bits = *rounding + kIncrement;
      bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
      bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
      step.dithers = true;
      step.noise = bits >> 32;
    }
    return step;
  }

  OPRACK_HOST_DEVICE void advance() const {
    if (hyperparameters->overflowed) return;
    if (count) ++*count;
    if (rounding) *rounding += kIncrement;
  }

  static constexpr uint64_t kIncrement = 0x9e3779b97f4a7c15;
};

// For a batch without ids. Otherwise the sort starts the step, which saves a launch.
void launch_advance(const Gpu& gpu, const StepStart& start);

}  // namespace oprack
