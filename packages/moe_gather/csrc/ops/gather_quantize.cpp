
#include "ops/arguments.h"
#include "pairs/ops/sort.h"
#include "permute/gather_plan.h"
#include "permute/gather_quantize_cpu.h"

namespace oprack {
namespace {

std::tuple<Tensor, Tensor> gather_quantize(const Tensor& x, const Tensor& token_indices,
                                           const Tensor& expert_indices, const Tensor& scores,
                                           const OptionalTensor& scale_ub,
                                           const OptionalTensor& valid_token_count) {
  Call call("gather_scale_quant_dense_tokens", x);
  const GatherScale p =
      checked_gather(call, x, token_indices, expert_indices, scores, valid_token_count);
  const Routing& routing = p.routing;
  const Fp8Results out = allocate_fp8(call, routing.pairs.all, p.x.width, scale_ub);
  call.run(
      [&] { dispatch_float(p.dtype, [&]<typename T>() { gather_quantize_cpu<T>(p, out.rows); }); },
      [&](const auto& gpu) {
        const int run = can_sort(routing.pairs.all, routing.tokens)
                            ? plan_quantized_run(routing.pairs.all, routing.tokens, row_bytes(x))
                            : 1;
        const Keys tokens{routing.token_indices, routing.pairs, routing.tokens};
        const int64_t* order = run > 1 ? sort_by_token(call, tokens).rows : nullptr;
        launch_gather_quantize(gpu, p, order, run, out.rows);
      });
  return {out.values, out.scales};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "gather_scale_quant_dense_tokens(Tensor x, Tensor token_indices, Tensor expert_indices, "
      "Tensor scores, Tensor? scale_ub=None, Tensor? valid_token_count=None) -> (Tensor, Tensor)");
}
OPRACK_IMPL("gather_scale_quant_dense_tokens", gather_quantize)

}  // namespace oprack
