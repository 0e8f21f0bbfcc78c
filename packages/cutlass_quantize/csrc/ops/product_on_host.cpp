// A GEMM on the CPU. All operands are exact in fp32, and torch multiplies them.
#include "gemm/steps_cpu.h"
#include "oprack/codecs/fp8.h"
#include "ops/aten.h"
#include "ops/product.h"

namespace oprack {
namespace {

namespace stable = torch::stable;

Tensor as_fp32(Call& call, const Tensor& operand, int width, const BlockScales& scales, int group) {
  const int64_t rows = leading_size(operand);
  const Tensor values = stable::view(call.converted(operand, ScalarType::Float), {rows, width});
  if (scales.data) {
    apply_block_scales_cpu(values.mutable_data_ptr<float>(), rows, width, scales, group);
  }
  return values;
}

Tensor rounded_weights(Call& call, const Int4Weights& weights, GemmPolicies policies, int group) {
  if (policies.operands.x == Element::kBf16) {
    return weights.dequantized(call, ScalarType::BFloat16, group);
  }
  const Tensor exact = weights.dequantized(call, ScalarType::Float, group);
  const auto bound = [&](float value) {
    const Tensor tensor = call.empty({}, ScalarType::Float);
    stable::fill_(tensor, value);
    return tensor;
  };
  call_aten("aten::minimum", "out", exact, bound(fp8_max(DType::kE4M3)), exact);
  call_aten("aten::maximum", "out", exact, bound(-fp8_max(DType::kE4M3)), exact);
  return call.converted(exact, ScalarType::Float8_e4m3fn);
}

Tensor rows_of(Call& call, const Gemm& p, Tensor x, Range tokens) {
  if (p.x_rows == nullptr) return stable::narrow(x, 0, tokens.begin, tokens.size());
  const Tensor rows = call.empty({tokens.size(), p.k}, ScalarType::Float);
  const float* from = x.const_data_ptr<float>();
  float* to = rows.mutable_data_ptr<float>();
  parallel_each(tokens.size(), p.k, [&](int64_t i) {
    std::copy_n(from + int64_t{p.x_rows[tokens.begin + i]} * p.k, p.k, to + i * p.k);
  });
  return rows;
}

}  // namespace

// The `out` form of mm is exempt from autocast.
void Product::run_on_host() {
  const Gemm& p = gemm;
  const std::vector<int64_t> starts = group_starts_cpu(p.groups, p.m);
  BFloat16* const out = static_cast<BFloat16*>(p.out);
  const Tensor x = as_fp32(call_, x_, p.k, p.x_blocks, 0);
  for (int group = 0; group < p.groups.count; ++group) {
    const Range tokens{starts[group], starts[group + 1]};
    if (tokens.size() == 0) continue;
    const Tensor codes = int4_           ? rounded_weights(call_, *int4_, p.policies, group)
                         : w_.dim() == 3 ? stable::select(w_, 0, group)
                                         : w_;
    const Tensor w = as_fp32(call_, codes, p.k, p.w_blocks, group);
    const Tensor product = call_.empty({tokens.size(), p.n}, ScalarType::Float);
    call_aten("aten::mm", "out", rows_of(call_, p, x, tokens), stable::transpose(w, 0, 1), product);
    std::vector<BFloat16> own(out ? 0 : product.numel());
    BFloat16* results = out ? out + tokens.begin * p.n : own.data();
    finish_product_cpu(p, product.const_data_ptr<float>(), tokens, group, results);
    if (p.activated.values) activate_cpu(p, results, tokens);
  }
  if (p.groups.zeroes_rest) std::fill(out + starts.back() * p.n, out + int64_t{p.m} * p.n, 0);
}

}  // namespace oprack
