// Optimizers, as policies applied to one row's summed gradient g: w -= step_size * g.
#pragma once

#include <cmath>
#include <stdexcept>

#include "oprack/basics.h"

namespace oprack {

// Kept in a tensor, so that they can change between replays of a CUDA graph.
struct Hyperparameters {
  float learning_rate, eps;
};

// A policy has one float of state per row or none. With state, `advance` takes the mean of g^2,
// or one slab's share of it, and must add up over slabs.
struct Sgd {
  static constexpr bool kHasState = false;
  OPRACK_HOST_DEVICE static float step_size(const Hyperparameters& h, float /*state*/) {
    return h.learning_rate;
  }
};

struct RowwiseAdagrad {
  static constexpr bool kHasState = true;
  OPRACK_HOST_DEVICE static float advance(float state, float mean_square) {
    return state + mean_square;
  }
  OPRACK_HOST_DEVICE static float step_size(const Hyperparameters& h, float state) {
    return h.learning_rate / (sqrtf(state) + h.eps);
  }
};

// The numbers that the Python module passes.
enum class OptimizerKind { kSgd, kRowwiseAdagrad };

template <typename Body>
void dispatch_optimizer(OptimizerKind kind, Body&& body) {
  if (kind == OptimizerKind::kSgd) return body.template operator()<Sgd>();
  if (kind == OptimizerKind::kRowwiseAdagrad) return body.template operator()<RowwiseAdagrad>();
  throw std::invalid_argument("unknown optimizer number");
}

}  // namespace oprack
