// The matrix products of an experts layer's backward. `extents` has the end of each expert's rows,
// and then their numbers.
#include "experts/products.h"
#include "gemm/grouped/grouped.h"
#include "gemm/grouped/grouped_plan.h"
#include "ops/aten.h"
#include "ops/checks.h"
#include "ops/hopper.h"

namespace oprack {
namespace {

// Returns the number of experts.
int check_operands(const Call& call, const Tensor& a, const Tensor& b, const Tensor& extents) {
  for (const Tensor& each : {a, b}) {
    call.check_dtype(each, "an operand", {ScalarType::BFloat16});
    for (const int64_t size : each.sizes()) check_size(call, size, "a size");
    call.check(each.numel() > 0 && each.sizes().back() % 8 == 0,
               "an operand must have rows, whose width is a multiple of 8");
  }
  call.check_rank(a, "an operand", 2);
  call.check_dtype(extents, "extents", {ScalarType::Int});
  check_shape(call, extents, "extents", {extents.numel() / 2 * 2});
  return extents.numel() / 2;
}

Matrix in_vectors(Call& call, const Tensor& values) {
  const Matrix rows = call.matrix(values);
  return rows.vectorizable<uint16_t>() ? rows : call.matrix(torch::stable::clone(values));
}

// On other GPUs torch reads the extents on the host, and its Hopper kernel has a limit.
bool torch_has_kernel(const Call& call, int experts) {
  return !call.on_gpu() || (has_hopper_kernels(call.gpu().arch) && experts < 1024);
}

Tensor grouped_mm(const Tensor& a, const Tensor& b, Tensor extents) {
  const OptionalTensor ends = torch::stable::narrow(extents, 0, 0, extents.numel() / 2);
  return call_aten("aten::_grouped_mm", "", a, b, ends, std::nullopt, std::nullopt);
}

// Each expert's `grad @ weight`. The rows of skipped pairs are not to be read.
Tensor expert_input_gradient(const Tensor& grad, const Tensor& weight, const Tensor& extents) {
  Call call("fused_experts (backward)", grad);
  const int experts = check_operands(call, grad, weight, extents);
  const int m = grad.size(0), k = grad.size(1), n = weight.sizes().back();
  check_shape(call, weight, "weight", {experts, k, n});
  const Matrix x = in_vectors(call, grad), w = in_vectors(call, weight);
  Gemm gemm{.policies = kBf16,
            .m = m,
            .n = n,
            .k = k,
            .x = {x.data, x.rows, 2 * x.width, 2 * x.stride},
            .w = {w.data, w.rows, 2 * w.width, 2 * w.stride},
            .w_is_transposed = true,
            .groups = {.count = experts,
                       .sizes = {static_cast<const int32_t*>(call.data(extents)) + experts}}};
  const bool grouped = call.on_gpu() && has_hopper_kernels(call.gpu().arch) &&
                       grouped::takes(gemm) && grouped::pays_transposed(m, experts);
  if (!grouped && torch_has_kernel(call, experts)) return grouped_mm(grad, weight, extents);
  const Tensor out = call.empty({m, n}, ScalarType::BFloat16);
  gemm.out = out.mutable_data_ptr();
  call.run([] {},
           [&](const auto& gpu) {
             if constexpr (kWithSm90a) {
               if (grouped) return grouped::launch_gemm(gpu, gemm);
             }
             launch_input_gradient(gpu, gemm);
           });
  return out;
}

// Each expert's `grad.T @ inputs`.
Tensor expert_weight_gradient(const Tensor& grad, const Tensor& inputs, const Tensor& extents) {
  Call call("fused_experts (backward)", grad);
  const int experts = check_operands(call, grad, inputs, extents);
  check_shape(call, inputs, "inputs", {grad.size(0), inputs.sizes().back()});
  if (torch_has_kernel(call, experts)) {
    return grouped_mm(torch::stable::transpose(grad, 0, 1), inputs, extents);
  }
  const Tensor out = call.empty({experts, grad.size(1), inputs.size(1)}, ScalarType::BFloat16);
  const WeightGradient p{.a = in_vectors(call, grad),
                         .b = in_vectors(call, inputs),
                         .experts = experts,
                         .ends = static_cast<const int32_t*>(call.data(extents)),
                         .out = out.mutable_data_ptr()};
  call.run([] {}, [&](const auto& gpu) { launch_weight_gradient(gpu, p); });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("_expert_input_gradient(Tensor grad, Tensor weight, Tensor extents) -> Tensor");
  m.def("_expert_weight_gradient(Tensor grad, Tensor inputs, Tensor extents) -> Tensor");
}
OPRACK_IMPL("_expert_input_gradient", expert_input_gradient)
OPRACK_IMPL("_expert_weight_gradient", expert_weight_gradient)

}  // namespace oprack
