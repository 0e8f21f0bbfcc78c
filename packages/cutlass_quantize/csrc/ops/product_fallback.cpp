#include "gemm/fallback_cpu.h"
#include "oprack/codecs/fp8.h"
#include "ops/product.h"

namespace oprack {
namespace {

namespace stable = torch::stable;

template <typename Step>
void run_step(Call& call, int rows, int width, const Step& step) {
  call.run([&] { step_cpu(rows, width, step); },
           [&](const auto& gpu) { launch_step(gpu, rows, width, step); });
}

// Calls an ATen op that takes only tensors and writes its result to one of them.
template <typename... Tensors>
void call_aten(const char* op, const char* overload, const Tensors&... tensors) {
  StableIValue stack[] = {stable::detail::from(tensors)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(op, overload, stack, TORCH_ABI_VERSION));
  stable::detail::to<Tensor>(stack[0]);  // Releases the returned handle.
}

Tensor as_fp32(Call& call, const Tensor& operand, int width, const BlockScales& scales) {
  const int64_t rows = leading_size(operand);
  const Tensor values = stable::view(call.converted(operand, ScalarType::Float), {rows, width});
  if (scales.data) {
    run_step(call, rows, width, ApplyBlockScales{values.mutable_data_ptr<float>(), width, scales});
  }
  return values;
}

Tensor rounded_weights(Call& call, const Int4Weights& weights, GemmPolicies policies) {
  if (policies.operands.x == Element::kBf16) return weights.dequantized(call, ScalarType::BFloat16);
  const Tensor exact = weights.dequantized(call, ScalarType::Float);
  const auto bound = [&](float value) {
    const Tensor tensor = call.empty({}, ScalarType::Float);
    stable::fill_(tensor, value);
    return tensor;
  };
  call_aten("aten::minimum", "out", exact, bound(fp8_max(DType::kE4M3)), exact);
  call_aten("aten::maximum", "out", exact, bound(-fp8_max(DType::kE4M3)), exact);
  return call.converted(exact, ScalarType::Float8_e4m3fn);
}

}  // namespace

// All operands are exact in fp32, and the `out` form of mm is exempt from autocast. The host cannot
// see a GPU's group sizes without waiting, so there every group is multiplied with all rows.
void Product::dequantize_and_multiply(const Tensor& out) {
  const RowGroups& groups = gemm.groups;
  int* starts = nullptr;
  if (groups.sizes.data || groups.count == 0) {
    starts = call_.scratch<int>(groups.count + 1);
    run_step(call_, 1, 1, FindGroupStarts{groups, gemm.m, starts});
    stable::fill_(out, 0);
  }
  const auto rows_of = [&](int group) -> Range {
    const int each = gemm.m / groups.count;
    if (!starts) return {group * each, (group + 1) * each};
    return call_.on_gpu() ? Range{0, gemm.m} : Range{starts[group], starts[group + 1]};
  };

  Tensor x = as_fp32(call_, x_, gemm.k, gemm.x_blocks);
  const Tensor all_weights = int4_ ? rounded_weights(call_, *int4_, gemm.policies) : w_;
  for (int group = 0; group < groups.count; ++group) {
    const Range rows = rows_of(group);
    if (rows.size() == 0) continue;
    const Tensor w = as_fp32(call_, w_.dim() == 3 ? stable::select(w_, 0, group) : all_weights,
                             gemm.k, gemm.w_blocks);
    const Tensor product = call_.empty({rows.size(), gemm.n}, ScalarType::Float);
    call_aten("aten::mm", "out", stable::narrow(x, 0, rows.begin, rows.size()),
              stable::transpose(w, 0, 1), product);
    run_step(call_, rows.size(), gemm.n,
             FinishProduct{gemm, product.const_data_ptr<float>(), int(rows.begin), group, starts});
  }
}

}  // namespace oprack
