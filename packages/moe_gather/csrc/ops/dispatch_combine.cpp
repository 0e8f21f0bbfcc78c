// dispatch, combine and their gradients. `rows` is the part of the plan that these need.
#include "oprack/parallel_cpu.h"
#include "pairs/ops/sort.h"
#include "pairs/token_rows.h"

namespace oprack {
namespace {

Sizes leading(const Tensor& tensor) { return tensor.sizes().slice(0, tensor.dim() - 1); }

void check_pairs(const Call& call, const Tensor& pairs, const char* name) {
  call.check(pairs.dim() >= 2, name, " must be [..., k], with a row for each token, but has shape ",
             ShapeOf{pairs});
}

// All but the operands and the result. `values` is either operand.
TokenRows problem_of(Call& call, const Tensor& rows, const OptionalTensor& weights,
                     const Tensor& values) {
  TokenRows p{
      .slots = {.each = rows.sizes().back(),
                .count = rows.numel(),
                .rows = call.indices(rows, "plan.rows"),
                .row_count = rows.numel(),
                .bad_row = call.errors("element {0} of plan.rows is {1}, but there are {2} rows")},
      .token_count = leading_size(rows),
      .width = values.sizes().back(),
      .dtype = to_dtype(values.scalar_type()),
      .element_bytes = static_cast<int>(values.element_size()),
      .out_stride = values.sizes().back()};
  if (weights) {
    p.slots.weight_dtype = call.check_float(*weights, "weights");
    call.check(weights->sizes().equals(rows.sizes()), "weights has shape ", ShapeOf{*weights},
               ", but the top-k ids ", ShapeOf{rows});
    p.slots.weights = call.data(*weights);
  }
  return p;
}

void check_tokens(const Call& call, const Tensor& x, const Tensor& pairs) {
  call.check_device(x, "x");
  call.check(x.dim() == pairs.dim() && leading(x).equals(leading(pairs)), "x has shape ",
             ShapeOf{x}, ", which does not fit the top-k ids' ", ShapeOf{pairs});
}

void check_routed(const Call& call, const Tensor& routed, const Tensor& rows) {
  call.check_rank(routed, "routed", 2);
  call.check(routed.size(0) == rows.numel(), "routed has ", routed.size(0),
             " rows, but the plan has ", rows.numel());
}

// Makes `p` produce the gradient of the weights too, if the move's other side is given.
Tensor allocate_dots(Call& call, TokenRows& p, Matrix& side, const OptionalTensor& other,
                     const Tensor& values, const OptionalTensor& weights) {
  if (!other) return call.empty({0}, ScalarType::Float);
  call.check(weights.has_value(), "there are no weights to differentiate");
  call.check_dtype(*other, "the saved input", {values.scalar_type()});
  side = call.matrix(*other);
  call.check(side.width == p.width, "the saved input has shape ", ShapeOf{*other});
  const Tensor dots = call.empty(weights->sizes(), weights->scalar_type());
  p.dots = dots.mutable_data_ptr();
  return dots;
}

TokenRows checked_spread(Call& call, const Tensor& x, const Tensor& rows,
                         const OptionalTensor& weights) {
  check_pairs(call, rows, "plan.rows");
  check_tokens(call, x, rows);
  if (weights) call.check_float(x, "x");
  TokenRows p = problem_of(call, rows, weights, x);
  p.tokens = call.matrix(x);
  return p;
}

TokenRows checked_collect(Call& call, const Tensor& routed, const Tensor& rows,
                          const OptionalTensor& weights) {
  check_routed(call, routed, rows);
  weights ? call.check_float(routed, "routed") : call.check_float_or_double(routed, "routed");
  check_pairs(call, rows, "plan.rows");
  TokenRows p = problem_of(call, rows, weights, routed);
  p.routed = call.matrix(routed);
  return p;
}

Tensor run_spread(Call& call, TokenRows& p, ScalarType dtype) {
  const Tensor routed = call.empty({p.slots.row_count, p.width}, dtype);
  p.out = routed.mutable_data_ptr();
  call.run([&] { spread_cpu(p); }, [&](const auto& gpu) { launch_spread(gpu, p); });
  return routed;
}

Tensor run_collect(Call& call, TokenRows& p, const Tensor& rows, ScalarType dtype) {
  std::vector<int64_t> shape = rows.sizes().vec();
  shape.back() = p.width;
  const Tensor out = call.empty(shape, dtype);
  p.out = out.mutable_data_ptr();
  call.run([&] { collect_cpu(p); }, [&](const auto& gpu) { launch_collect(gpu, p); });
  return out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> dispatch(const Tensor& x, const Tensor& top_k_ids,
                                                    int64_t num_experts,
                                                    const OptionalTensor& weights) {
  Call call("dispatch", x);
  check_pairs(call, top_k_ids, "top_k_ids");
  call.check_not_negative(num_experts, "num_experts");
  const int64_t pairs = top_k_ids.numel();
  check_routable(call, pairs, num_experts);
  const Keys experts{.values = call.indices(top_k_ids, "top_k_ids"),
                     .pairs = {.all = pairs},
                     .limit = num_experts,
                     .skips_high = true,
                     .bad = call.errors("element {0} of top_k_ids is negative: {1}")};
  const Tensor rows = call.empty(top_k_ids.sizes(), ScalarType::Int);
  TokenRows p = checked_spread(call, x, rows, weights);
  const Tensor offsets = call.empty({num_experts}, ScalarType::Int);
  const Tensor row_experts = call.empty({pairs}, ScalarType::Int);
  sort_by_key(
      call, experts,
      PlanOrder{rows.mutable_data_ptr<int32_t>(), offsets.mutable_data_ptr<int32_t>(),
                row_experts.mutable_data_ptr<int32_t>(), static_cast<uint32_t>(num_experts)});
  return {run_spread(call, p, x.scalar_type()), rows, offsets, row_experts};
}

Tensor combine(const Tensor& routed, const Tensor& rows, const OptionalTensor& weights) {
  Call call("combine", routed);
  TokenRows p = checked_collect(call, routed, rows, weights);
  return run_collect(call, p, rows, routed.scalar_type());
}

std::tuple<Tensor, Tensor> dispatch_backward(const Tensor& grad_routed, const Tensor& rows,
                                             const OptionalTensor& weights,
                                             const OptionalTensor& x) {
  Call call("dispatch (backward)", grad_routed);
  TokenRows p = checked_collect(call, grad_routed, rows, weights);
  if (x) check_tokens(call, *x, rows);
  const Tensor grad_weights = allocate_dots(call, p, p.tokens, x, grad_routed, weights);
  return {run_collect(call, p, rows, grad_routed.scalar_type()), grad_weights};
}

std::tuple<Tensor, Tensor> combine_backward(const Tensor& grad_out, const Tensor& rows,
                                            const OptionalTensor& weights,
                                            const OptionalTensor& routed) {
  Call call("combine (backward)", grad_out);
  TokenRows p = checked_spread(call, grad_out, rows, weights);
  if (routed) check_routed(call, *routed, rows);
  const Tensor grad_weights = allocate_dots(call, p, p.routed, routed, grad_out, weights);
  call.check(p.slots.count <= UINT32_MAX, "plan.rows has ", p.slots.count,
             " elements; the limit is 2^32 - 1");
  p.writers = call.scratch<uint32_t>(p.slots.row_count);
  const Tensor grad_routed = run_spread(call, p, grad_out.scalar_type());
  const CheckWritten check{p, call.errors("plan.rows must name each row once, but lacks row {0}")};
  call.run([&] { parallel_each(p.slots.row_count, 4, check); },
           [&](const auto& gpu) { launch_check_written(gpu, check); });
  return {grad_routed, grad_weights};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "_dispatch(Tensor x, Tensor top_k_ids, SymInt num_experts, Tensor? weights) -> "
      "(Tensor, Tensor, Tensor, Tensor)");
  m.def("_combine(Tensor routed, Tensor rows, Tensor? weights) -> Tensor");
  m.def(
      "_dispatch_backward(Tensor grad_routed, Tensor rows, Tensor? weights, Tensor? x) -> "
      "(Tensor, Tensor)");
  m.def(
      "_combine_backward(Tensor grad_out, Tensor rows, Tensor? weights, Tensor? routed) -> "
      "(Tensor, Tensor)");
}
OPRACK_IMPL("_dispatch", dispatch)
OPRACK_IMPL("_combine", combine)
OPRACK_IMPL("_dispatch_backward", dispatch_backward)
OPRACK_IMPL("_combine_backward", combine_backward)

}  // namespace oprack
