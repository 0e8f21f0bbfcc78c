
#include "ops/arguments.h"
#include "pairs/ops/sort.h"
#include "pairs/token_rows.h"
#include "permute/gather_scale_cpu.h"
#include "permute/slot_scores.h"

namespace oprack {
namespace {

Tensor gather_scale(const Tensor& x, const Tensor& token_indices, const Tensor& expert_indices,
                    const Tensor& scores, const OptionalTensor& valid_token_count) {
  Call call("gather_scale_dense_tokens", x);
  const GatherScale p =
      checked_gather(call, x, token_indices, expert_indices, scores, valid_token_count);
  const Tensor out = call.empty({p.routing.pairs.all, p.x.width}, x.scalar_type());
  void* data = out.mutable_data_ptr();
  call.run(
      [&] {
        dispatch_float(p.dtype, [&]<typename T>() { gather_scale_cpu(p, static_cast<T*>(data)); });
      },
      [&](const auto& gpu) { launch_gather_scale(gpu, p, data); });
  return out;
}

std::tuple<Tensor, Tensor> gather_scale_backward(const Tensor& grad_out, const Tensor& x,
                                                 const Tensor& token_indices,
                                                 const Tensor& expert_indices, const Tensor& scores,
                                                 const OptionalTensor& valid_token_count) {
  Call call("gather_scale_dense_tokens (backward)", x);
  const GatherScale p =
      checked_gather(call, x, token_indices, expert_indices, scores, valid_token_count);
  call.check_dtype(grad_out, "grad_out", {x.scalar_type()});
  call.check(grad_out.sizes().equals({p.routing.pairs.all, p.x.width}), "grad_out has shape ",
             ShapeOf{grad_out}, ", unlike the output");
  const Tensor grad_x = call.empty(x.sizes(), x.scalar_type());
  const Tensor grad_scores = call.empty(scores.sizes(), scores.scalar_type());
  const Routing& routing = p.routing;
  const int64_t pairs = routing.pairs.all;
  const TokenOrder order =
      sort_by_token(call, {routing.token_indices, routing.pairs, routing.tokens});
  int64_t* elements = call.scratch<int64_t>(2 * pairs);
  float *weights = reinterpret_cast<float*>(elements + pairs), *dots = weights + pairs;
  char* by_scores = static_cast<char*>(grad_scores.mutable_data_ptr());
  const int64_t bytes = scores.numel() * scores.element_size();
  const SlotScores look_up{p, order, elements, weights, by_scores, bytes};
  call.run([&] { parallel_each(look_up.steps(), 8, look_up); },
           [&](const auto& gpu) { launch_slot_scores(gpu, look_up); });

  const TokenRows sums{.slots = {.starts = order.starts,
                                 .count = pairs,
                                 .rows = {order.rows, true},
                                 .row_count = pairs,
                                 .weights = weights},
                       .token_count = routing.tokens,
                       .width = p.x.width,
                       .dtype = p.dtype,
                       .element_bytes = static_cast<int>(x.element_size()),
                       .tokens = p.x,
                       .routed = call.matrix(grad_out),
                       .out = grad_x.mutable_data_ptr(),
                       .out_stride = p.x.width,
                       .dots = dots};
  const auto by_score = [&](const DotParts& parts) {
    return ScoreGradient{order.starts, elements,      parts, Divisor(routing.experts),
                         by_scores,    p.scores.dtype};
  };
  call.run(
      [&] {
        collect_cpu(sums);
        parallel_each(pairs, 8, by_score({dots, 1}));
      },
      [&](const auto& gpu) {
        launch_score_gradient(gpu, pairs, by_score(launch_collect_in_parts(gpu, sums)));
      });
  return {grad_x, grad_scores};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "gather_scale_dense_tokens(Tensor x, Tensor token_indices, Tensor expert_indices, "
      "Tensor scores, Tensor? valid_token_count=None) -> Tensor");
  m.def(
      "_gather_scale_backward(Tensor grad_out, Tensor x, Tensor token_indices, "
      "Tensor expert_indices, Tensor scores, Tensor? valid_token_count) -> (Tensor, Tensor)");
}
OPRACK_IMPL("gather_scale_dense_tokens", gather_scale)
OPRACK_IMPL("_gather_scale_backward", gather_scale_backward)

}  // namespace oprack
