
#include "activation/silu_mul_cpu.h"
#include "oprack/dispatch.h"
#include "ops/arguments.h"

namespace oprack {
namespace {

SiluMul checked_problem(Call& call, const Tensor& x0, const Tensor& x1,
                        const OptionalTensor& valid_token_count) {
  call.check_rank(x0, "x0", 2);
  const DType dtype = call.check_float(x0, "x0");
  call.check_dtype(x1, "x1", {x0.scalar_type()});
  call.check(x1.sizes().equals(x0.sizes()), "x1 has shape ", ShapeOf{x1}, ", but x0 ", ShapeOf{x0});
  return {call.matrix(x0), call.matrix(x1), dtype,
          checked_valid_count(call, valid_token_count, x0.size(0))};
}

Tensor silu_mul(const Tensor& x0, const Tensor& x1, const OptionalTensor& valid_token_count) {
  Call call("silu_mul", x0);
  const SiluMul p = checked_problem(call, x0, x1, valid_token_count);
  const Tensor out = call.empty(x0.sizes(), x0.scalar_type());
  void* data = out.mutable_data_ptr();
  call.run(
      [&] {
        dispatch_float(p.dtype, [&]<typename T>() { silu_mul_cpu(p, static_cast<T*>(data)); });
      },
      [&](const auto& gpu) { launch_silu_mul(gpu, p, data); });
  return out;
}

std::tuple<Tensor, Tensor> silu_mul_quant(const Tensor& x0, const Tensor& x1,
                                          const OptionalTensor& scale_ub,
                                          const OptionalTensor& valid_token_count) {
  Call call("silu_mul_quant", x0);
  const SiluMul p = checked_problem(call, x0, x1, valid_token_count);
  const Fp8Results out = allocate_fp8(call, p.x0.rows, p.x0.width, scale_ub);
  call.run(
      [&] { dispatch_float(p.dtype, [&]<typename T>() { silu_mul_quant_cpu<T>(p, out.rows); }); },
      [&](const auto& gpu) { launch_silu_mul_quant(gpu, p, out.rows); });
  return {out.values, out.scales};
}

Tensor silu_mul_backward(const Tensor& grad_out, const Tensor& x0, const Tensor& x1,
                         const OptionalTensor& valid_token_count) {
  Call call("silu_mul (backward)", x0);
  const SiluMul p = checked_problem(call, x0, x1, valid_token_count);
  call.check_dtype(grad_out, "grad_out", {x0.scalar_type()});
  call.check(grad_out.sizes().equals(x0.sizes()), "grad_out has shape ", ShapeOf{grad_out},
             ", unlike the output");
  const Matrix seeds = call.matrix(grad_out);
  const Tensor grads = call.empty({p.x0.rows, 2 * p.x0.width}, x0.scalar_type());
  void* data = grads.mutable_data_ptr();
  call.run(
      [&] {
        dispatch_float(
            p.dtype, [&]<typename T>() { silu_mul_backward_cpu(p, seeds, static_cast<T*>(data)); });
      },
      [&](const auto& gpu) { launch_silu_mul_backward(gpu, p, seeds, data); });
  return grads;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("silu_mul(Tensor x0, Tensor x1, Tensor? valid_token_count=None) -> Tensor");
  m.def(
      "silu_mul_quant(Tensor x0, Tensor x1, Tensor? scale_ub=None, "
      "Tensor? valid_token_count=None) -> (Tensor, Tensor)");
  m.def(
      "_silu_mul_backward(Tensor grad_out, Tensor x0, Tensor x1, Tensor? valid_token_count) -> "
      "Tensor");
}
OPRACK_IMPL("silu_mul", silu_mul)
OPRACK_IMPL("silu_mul_quant", silu_mul_quant)
OPRACK_IMPL("_silu_mul_backward", silu_mul_backward)

}  // namespace oprack
