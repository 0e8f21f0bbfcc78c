#pragma once

#include "experts/activation_backward.h"
#include "oprack/parallel_cpu.h"

namespace oprack {

inline void activation_backward_cpu(const ActivationBackward& p) {
  const int64_t n = p.width + p.partner();
  p.activation.dispatch([&]<Function kFunction>() {
    parallel_each(p.pairs.count, 8 * p.width, [&](int64_t pair) {
      const int64_t signed_row = p.pairs.rows[pair],
                    row = signed_row < 0 ? ~signed_row : signed_row;
      const bool live = p.pairs.live(signed_row);
      const BFloat16* grad = static_cast<const BFloat16*>(p.grad) + row * p.width;
      const BFloat16* gates = static_cast<const BFloat16*>(p.gate_up) + row * n;
      BFloat16* out = static_cast<BFloat16*>(p.grad_gate_up) + row * n;
      const float weight = live ? p.pairs.weight(pair) : 0;
      float dot = 0;
      for (int64_t i = 0; i < p.width; ++i) {
        ActivationBackward::Element its{};
        if (live) {
          its = p.element<kFunction>(weight * float(grad[i]), gates[i], gates[i + p.partner()]);
          dot += float(grad[i]) * its.activated;
        }
        out[i + p.partner()] = its.of_up;
        out[i] = its.of_gate;
        if (p.weighted)
          static_cast<BFloat16*>(p.weighted)[row * p.width + i] = weight * its.activated;
      }
      p.grad_weights[pair] = dot;
    });
  });
}

}  // namespace oprack
