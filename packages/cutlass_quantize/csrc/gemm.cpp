#include <mutex>

#include "gemm_plan.h"
#include "oprack/call.h"
#include "oprack/dispatch.h"

namespace oprack {
namespace {

// Checked operands; the vectors are flat fp32.
struct Operands {
  Tensor x, w, x_scale, w_scale;
  std::optional<Tensor> bias;
  int64_t m, n, k;
};

Tensor fp32_vector(const Call& call, const Tensor& tensor, const char* name, int64_t count,
                   const char* per) {
  call.check_float(tensor, name);
  call.check(tensor.numel() == count, name, " must have ", count, " elements, one per row of ", per,
             ", but has shape ", ShapeOf{tensor});
  return call.converted(tensor, ScalarType::Float);
}

// Calls an ATen op that takes only tensors and writes its result to one of them.
template <typename... Tensors>
void call_aten(const char* op, const char* overload, const Tensors&... tensors) {
  StableIValue stack[] = {torch::stable::detail::from(tensors)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(op, overload, stack, TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // Releases the returned handle.
}

// For the CPU, and for whatever the Hopper kernels do not take. FP8 values are exact in fp32 and
// TF32, and the `out` form of mm is exempt from autocast.
void dequantize_and_multiply(const Call& call, const Operands& o, const Tensor& out) {
  using torch::stable::view;
  const Tensor x = view(call.converted(o.x, ScalarType::Float), {o.m, o.k});
  const Tensor w = torch::stable::transpose(call.converted(o.w, ScalarType::Float), 0, 1);
  Tensor product = call.empty({o.m, o.n}, ScalarType::Float);
  call_aten("aten::mm", "out", x, w, product);
  call_aten("aten::mul_", "Tensor", product, view(o.x_scale, {o.m, 1}));
  call_aten("aten::mul_", "Tensor", product, view(o.w_scale, {o.n}));
  if (o.bias) product = torch::stable::subtract(product, view(*o.bias, {o.n}), /*alpha=*/-1.0);
  call.copy(view(out, {o.m, o.n}), product);
}

// Whether the CUTLASS kernels can run here; says once why not.
bool has_fast_path(const Call& call, const Operands& o) {
  static const bool forced = env_flag("OPRACK_FORCE_GEMM_FALLBACK");
  const bool e4m3 = o.x.scalar_type() == ScalarType::Float8_e4m3fn &&
                    o.w.scalar_type() == ScalarType::Float8_e4m3fn;
  const char* reason = forced                  ? "OPRACK_FORCE_GEMM_FALLBACK is set"
                       : call.gpu().arch != 90 ? "the CUTLASS kernels need an sm_90 GPU"
                       : !kWithSm90a           ? "this wheel was built without 9.0a"
                       : !e4m3                 ? "the CUTLASS kernels take only float8_e4m3fn"
                                               : nullptr;
  if (reason == nullptr) return true;
  static std::once_flag once;
  std::call_once(once, [&] {
    warn(std::string("f8f8bf16_rowwise: using the slow dequantize and matmul path: ") + reason);
  });
  return false;
}

// A [rows, width] view of a fresh matrix whose rows are `stride` apart.
Tensor padded_empty(const Call& call, int64_t rows, int64_t width, int64_t stride,
                    ScalarType dtype) {
  Tensor padded = call.empty({rows, stride}, dtype);
  return torch::stable::narrow(padded, 1, 0, width);
}

// TMA wants aligned rows that do not overlap, even if there is only one; the rest is copied.
Matrix tma_operand(Call& call, const Tensor& operand) {
  Matrix matrix = call.matrix(operand);
  if (aligned_to(kVectorBytes, matrix.data, matrix.stride) && matrix.stride >= matrix.width) {
    return matrix;
  }
  matrix.stride = round_up(matrix.width, kVectorBytes);
  const Tensor staged =
      padded_empty(call, matrix.rows, matrix.width, matrix.stride, operand.scalar_type());
  call.copy(torch::stable::view(staged, operand.sizes()), operand);
  matrix.data = call.matrix(staged).data;
  return matrix;
}

template <typename Device>
void multiply_with_cutlass(Call& call, const Device& gpu, const Operands& o, const Tensor& out,
                           bool fast_accum) {
  if constexpr (kWithSm90a) {
    call.check(std::max({o.m, o.n, o.k}) <= INT32_MAX - 256, "M, N and K must be below 2^31 - 256");
    const Matrix x = tma_operand(call, o.x);
    const Matrix w = tma_operand(call, o.w);
    const int64_t out_stride = round_up(o.n, kVectorBytes / sizeof(BFloat16));
    const bool staged = out_stride != o.n;
    const Tensor target =
        staged ? padded_empty(call, o.m, o.n, out_stride, ScalarType::BFloat16) : out;
    launch_gemm(gpu, plan_gemm(o.m, o.n, fast_accum, gpu.sm_count),
                {.x = x.data,
                 .w = w.data,
                 .out = target.mutable_data_ptr(),
                 .x_scale = o.x_scale.const_data_ptr<float>(),
                 .w_scale = o.w_scale.const_data_ptr<float>(),
                 .bias = o.bias ? o.bias->const_data_ptr<float>() : nullptr,
                 .m = static_cast<int>(o.m),
                 .n = static_cast<int>(o.n),
                 .k = static_cast<int>(o.k),
                 .x_stride = x.stride,
                 .w_stride = w.stride,
                 .out_stride = out_stride});
    if (staged) call.copy(torch::stable::view(out, {o.m, o.n}), target);
  }
}

Tensor f8f8bf16_rowwise(const Tensor& XQ, const Tensor& WQ, const Tensor& x_scale,
                        const Tensor& w_scale, const std::optional<Tensor>& bias,
                        bool use_fast_accum) {
  Call call("f8f8bf16_rowwise", XQ);
  call.check_dtype(XQ, "XQ", {ScalarType::Float8_e4m3fn, ScalarType::Float8_e5m2});
  call.check_dtype(WQ, "WQ", {ScalarType::Float8_e4m3fn, ScalarType::Float8_e5m2});
  call.check_rank(WQ, "WQ", 2);
  const int64_t m = leading_size(XQ), n = WQ.size(0), k = WQ.size(1);
  call.check(XQ.dim() >= 1 && XQ.sizes().back() == k, "XQ of shape ", ShapeOf{XQ},
             " and WQ of shape ", ShapeOf{WQ}, " must agree in their last dimension");
  const Operands operands{
      XQ,
      WQ,
      fp32_vector(call, x_scale, "x_scale", m, "XQ"),
      fp32_vector(call, w_scale, "w_scale", n, "WQ"),
      bias ? std::optional(fp32_vector(call, *bias, "bias", n, "WQ")) : std::nullopt,
      m,
      n,
      k};

  std::vector<int64_t> shape = XQ.sizes().vec();
  shape.back() = n;
  const Tensor out = call.empty(shape, ScalarType::BFloat16);
  if (m == 0 || n == 0) return out;
  call.run([&] { dequantize_and_multiply(call, operands, out); },
           [&](const auto& gpu) {
             if (k > 0 && has_fast_path(call, operands)) {
               multiply_with_cutlass(call, gpu, operands, out, use_fast_accum);
             } else {
               dequantize_and_multiply(call, operands, out);
             }
           });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "f8f8bf16_rowwise(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor? bias=None, "
      "bool use_fast_accum=True) -> Tensor");
}
OPRACK_IMPL("f8f8bf16_rowwise", f8f8bf16_rowwise)

}  // namespace oprack
