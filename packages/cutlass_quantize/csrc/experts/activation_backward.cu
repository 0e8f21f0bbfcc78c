#include "experts/activation_backward.h"

#include "oprack/launch.cuh"
#include "oprack/vector.cuh"
#include "oprack/warp.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 128;

// A warp has a pair.
template <Function kFunction, int kWidth>
__global__ void __launch_bounds__(kThreads)
    activation_backward_kernel(const __grid_constant__ ActivationBackward p) {
  using Values = Vector<BFloat16, kWidth>;
  const int64_t pair = global_thread() / kWarp, n = p.width + p.partner();
  enter_kernel();
  if (pair >= p.pairs.count) return;
  const int64_t signed_row = p.pairs.rows[pair], row = signed_row < 0 ? ~signed_row : signed_row;
  const bool live = p.pairs.live(signed_row);
  const float weight = p.pairs.weight(pair);
  float dot = 0;
#pragma unroll 1
  for (int64_t at = threadIdx.x % kWarp * kWidth; at < p.width; at += kWarp * kWidth) {
    Values of_gates, of_ups, weighted;
    if (live) {
      const BFloat16* from = static_cast<const BFloat16*>(p.gate_up) + row * n + at;
      const Values gates = Values::load_streaming(from);
      const Values ups = Values::load_streaming(from + p.partner());
      const Values grad =
          Values::load_streaming(static_cast<const BFloat16*>(p.grad) + row * p.width + at);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const auto its = p.element<kFunction>(weight * float(grad[i]), gates[i], ups[i]);
        dot += float(grad[i]) * its.activated;
        of_gates[i] = its.of_gate, of_ups[i] = its.of_up, weighted[i] = weight * its.activated;
      }
    }
    BFloat16* to = static_cast<BFloat16*>(p.grad_gate_up) + row * n + at;
    of_gates.store_streaming(to);
    if (p.activation.gated) of_ups.store_streaming(to + p.width);
    if (p.weighted)
      weighted.store_streaming(static_cast<BFloat16*>(p.weighted) + row * p.width + at);
  }
  dot = sum_lanes(dot, kWarp);
  if (threadIdx.x % kWarp == 0) p.grad_weights[pair] = dot;
}

}  // namespace

void launch_activation_backward(const Gpu& gpu, const ActivationBackward& p) {
  const bool aligned = aligned_to(kVectorBytes, p.width * sizeof(BFloat16), p.grad, p.gate_up);
  dispatch_int<0, 1, 2, 3, 4, 5, 6>(int(p.activation.function), [&]<int kFunction>() {
    dispatch_vector<BFloat16>(aligned, [&]<int kWidth>() {
      launch(gpu, activation_backward_kernel<Function(kFunction), kWidth>,
             ceil_div(p.pairs.count * kWarp, kThreads), kThreads, p);
    });
  });
}

}  // namespace oprack
