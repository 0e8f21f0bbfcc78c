// The steps of an experts layer's backward that are no matrix products. They trust `rows`, which
// the forward's sort has made.
#include "experts/activation_backward_cpu.h"
#include "ops/checks.h"
#include "ops/experts.h"

namespace oprack {
namespace {

Slots checked_slots(Call& call, const Tensor& rows, const OptionalTensor& weights) {
  call.check_dtype(rows, "rows", {ScalarType::Int});
  call.check_rank(rows, "rows", 2);
  if (weights) check_shape(call, *weights, "top_k_weights", rows.sizes());
  return slots_of(call, static_cast<const int32_t*>(call.data(rows)), rows.numel(), rows.size(1),
                  weights);
}

void check_bf16_rows(const Call& call, const Tensor& values, const char* name, int64_t rows) {
  call.check_dtype(values, name, {ScalarType::BFloat16});
  call.check_rank(values, name, 2);
  check_shape(call, values, name, {rows, values.size(1)});
}

// Copies each token to the rows of its pairs, or with `sums` adds those up.
Tensor move_expert_rows(const Tensor& values, const Tensor& rows, bool sums) {
  Call call("fused_experts (backward)", values);
  const Slots slots = checked_slots(call, rows, {});
  const int64_t tokens = rows.size(0);
  check_bf16_rows(call, values, "values", sums ? slots.count : tokens);
  const Tensor out = call.empty_rows(sums ? tokens : slots.count, values);
  TokenRows p = move_of(slots, tokens, out);
  (sums ? p.routed : p.tokens) = call.matrix(values);
  call.run([&] { sums ? collect_cpu(p) : spread_cpu(p); },
           [&](const auto& gpu) { sums ? launch_collect(gpu, p) : launch_spread(gpu, p); });
  return out;
}

// Returns the gradients of `gate_up` and of the weights, and the weighted activation if wanted.
std::tuple<Tensor, Tensor, Tensor> activation_backward(const Tensor& grad, const Tensor& gate_up,
                                                       const Tensor& rows, const Tensor& weights,
                                                       bool gated, int64_t function,
                                                       double gate_limit, double up_limit,
                                                       double alpha, double up_offset,
                                                       bool wants_weighted) {
  Call call("fused_experts (backward)", grad);
  const Slots slots = checked_slots(call, rows, weights);
  check_bf16_rows(call, grad, "grad", slots.count);
  call.check_dtype(gate_up, "gate_up", {ScalarType::BFloat16});
  check_shape(call, gate_up, "gate_up", {slots.count, grad.size(1) << gated});
  const Tensor grad_gate_up = call.empty(gate_up.sizes(), ScalarType::BFloat16);
  const Tensor grad_weights = call.empty(rows.sizes(), ScalarType::Float);
  const Tensor weighted = call.empty_rows(wants_weighted ? slots.count : 0, grad);
  const ActivationBackward p{.pairs = slots,
                             .activation = checked_activation(call, function, gated, gate_limit,
                                                              up_limit, alpha, up_offset),
                             .width = grad.size(1),
                             .grad = call.data(grad),
                             .gate_up = call.data(gate_up),
                             .grad_gate_up = grad_gate_up.mutable_data_ptr(),
                             .weighted = wants_weighted ? weighted.mutable_data_ptr() : nullptr,
                             .grad_weights = grad_weights.mutable_data_ptr<float>()};
  call.run([&] { activation_backward_cpu(p); },
           [&](const auto& gpu) { launch_activation_backward(gpu, p); });
  return {grad_gate_up, grad_weights, weighted};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("_move_expert_rows(Tensor values, Tensor rows, bool sums) -> Tensor");
  m.def(
      "_expert_activation_backward(Tensor grad, Tensor gate_up, Tensor rows, Tensor top_k_weights, "
      "bool gated, int function, float gate_limit, float up_limit, float alpha, float up_offset, "
      "bool wants_weighted) -> (Tensor, Tensor, Tensor)");
}
OPRACK_IMPL("_move_expert_rows", move_expert_rows)
OPRACK_IMPL("_expert_activation_backward", activation_backward)

}  // namespace oprack
