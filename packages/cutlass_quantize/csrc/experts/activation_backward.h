// The middle of an experts layer's backward, pair by pair. All matrices are contiguous bf16, with a
// row for each pair. Those of a skipped pair are not read, and get zeros.
#pragma once

#include "gemm/activation.h"
#include "oprack/gpu.h"
#include "pairs/token_rows.h"

namespace oprack {

struct ActivationBackward {
  Slots pairs;
  Activation activation;
  int64_t width;               // Of the activation.
  const void *grad, *gate_up;  // The former is not yet multiplied by the routing weights.
  void* grad_gate_up;
  void* weighted;  // The activation times the routing weight. It may be null.
  float* grad_weights;

  OPRACK_HOST_DEVICE int64_t partner() const { return activation.gated ? width : 0; }

  struct Element {
    float of_gate, of_up, activated;
  };

  template <Function kFunction>
  OPRACK_HOST_DEVICE Element element(float weighted_grad, float gate, float up) const {
    const ValueAndSlope f = activation.of_gate<kFunction>(gate);
    const ValueAndSlope g =
        activation.gated ? activation.of_up<kFunction>(up) : ValueAndSlope{1, 0};
    return {weighted_grad * f.slope * g.value, weighted_grad * f.value * g.slope,
            f.value * g.value};
  }
};

void launch_activation_backward(const Gpu& gpu, const ActivationBackward& problem);

}  // namespace oprack
