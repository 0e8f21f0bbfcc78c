// The GEMMs of two FP8 operands.
#include "oprack/ops/fp8.h"
#include "ops/checks.h"
#include "ops/product.h"

namespace oprack {
namespace {

GemmPolicies fp8_policies(bool fast) { return fast ? kFp8 : kFp8Precise; }

Product fp8_product(Call& call, GemmPolicies policies, const Tensor& x, const Tensor& w,
                    int64_t w_rank = 2, const char* x_name = "XQ", const char* w_name = "WQ") {
  call.check_dtype(x, x_name, {ScalarType::Float8_e4m3fn, ScalarType::Float8_e5m2});
  call.check_dtype(w, w_name, {ScalarType::Float8_e4m3fn, ScalarType::Float8_e5m2});
  call.check_rank(w, w_name, w_rank);
  return {call, policies, x, x_name, w, w_name};
}

Product rowwise(Call& call, const Tensor& XQ, const Tensor& WQ, int64_t w_rank,
                const Tensor& x_scale, const Tensor& w_scale, const OptionalTensor& bias,
                bool use_fast_accum) {
  Product product = fp8_product(call, fp8_policies(use_fast_accum), XQ, WQ, w_rank);
  product.gemm.x_scale = product.token_scales(x_scale, "x_scale");
  product.gemm.w_scale = product.channel_scales(w_scale, "w_scale");
  product.set_bias(bias);
  return product;
}

Tensor f8f8bf16_rowwise(const Tensor& XQ, const Tensor& WQ, const Tensor& x_scale,
                        const Tensor& w_scale, const OptionalTensor& bias, bool use_fast_accum) {
  Call call("f8f8bf16_rowwise", XQ);
  return rowwise(call, XQ, WQ, 2, x_scale, w_scale, bias, use_fast_accum).run();
}

void f8f8bf16_rowwise_out(const Tensor& XQ, const Tensor& WQ, const Tensor& x_scale,
                          const Tensor& w_scale, const Tensor& output, const OptionalTensor& bias,
                          bool use_fast_accum) {
  Call call("f8f8bf16_rowwise_out", XQ);
  rowwise(call, XQ, WQ, 2, x_scale, w_scale, bias, use_fast_accum).run_into(output);
}

Product batched(Call& call, const Tensor& XQ, const Tensor& WQ, const Tensor& x_scale,
                const Tensor& w_scale, const OptionalTensor& bias, bool use_fast_accum) {
  call.check_rank(XQ, "XQ", 3);
  call.check_rank(WQ, "WQ", 3);
  call.check(XQ.size(0) == WQ.size(0), "XQ of shape ", ShapeOf{XQ}, " and WQ of shape ",
             ShapeOf{WQ}, " must agree in their first dimension");
  return rowwise(call, XQ, WQ, 3, x_scale, w_scale, bias, use_fast_accum);
}

Tensor f8f8bf16_rowwise_batched(const Tensor& XQ, const Tensor& WQ, const Tensor& x_scale,
                                const Tensor& w_scale, const OptionalTensor& bias,
                                bool use_fast_accum) {
  Call call("f8f8bf16_rowwise_batched", XQ);
  return batched(call, XQ, WQ, x_scale, w_scale, bias, use_fast_accum).run();
}

void into_f8f8bf16_rowwise_batched(const Tensor& XQ, const Tensor& WQ, const Tensor& x_scale,
                                   const Tensor& w_scale, const OptionalTensor& bias,
                                   bool use_fast_accum, const Tensor& output) {
  Call call("f8f8bf16_rowwise_batched", XQ);
  batched(call, XQ, WQ, x_scale, w_scale, bias, use_fast_accum).run_into(output);
}

Tensor f8f8bf16_rowwise_grouped_stacked(const Tensor& XQ, const Tensor& WQ, const Tensor& x_scale,
                                        const Tensor& w_scale, const Tensor& M_sizes) {
  Call call("f8f8bf16_rowwise_grouped_stacked", XQ);
  call.check_rank(XQ, "XQ", 2);
  Product product = rowwise(call, XQ, WQ, 3, x_scale, w_scale, {}, true);
  call.check(M_sizes.sizes().equals({WQ.size(0)}), "M_sizes must have shape [", WQ.size(0),
             "], but has shape ", ShapeOf{M_sizes});
  product.gemm.groups.sizes = call.indices(M_sizes, "M_sizes");
  product.gemm.groups.bad_size =
      call.errors("M_sizes[{0}] is {1}, but must be from 0 to the {2} rows that are left");
  return product.run();
}

Tensor f8f8bf16(const Tensor& XQ, const Tensor& WQ, const Tensor& scale, bool use_fast_accum) {
  Call call("f8f8bf16", XQ);
  Product product = fp8_product(call, fp8_policies(use_fast_accum), XQ, WQ);
  product.gemm.w_scale = product.one_scale(scale, "scale");
  return product.run();
}

Tensor f8f8bf16_tensorwise(const Tensor& XQ, const Tensor& WQ, double scale, bool use_fast_accum) {
  Call call("f8f8bf16_tensorwise", XQ);
  Product product = fp8_product(call, fp8_policies(use_fast_accum), XQ, WQ);
  product.gemm.alpha = scale;
  return product.run();
}

Product cublas(Call& call, const Tensor& A, const Tensor& B, const OptionalTensor& Ainvs,
               const OptionalTensor& Binvs, bool use_fast_accum) {
  Product product = fp8_product(call, fp8_policies(use_fast_accum), A, B, 2, "A", "B");
  if (Ainvs) product.gemm.x_scale = product.one_scale(*Ainvs, "Ainvs");
  if (Binvs) product.gemm.w_scale = product.one_scale(*Binvs, "Binvs");
  return product;
}

Tensor f8f8bf16_cublas(const Tensor& A, const Tensor& B, const OptionalTensor& Ainvs,
                       const OptionalTensor& Binvs, bool use_fast_accum) {
  Call call("f8f8bf16_cublas", A);
  return cublas(call, A, B, Ainvs, Binvs, use_fast_accum).run();
}

void into_f8f8bf16_cublas(const Tensor& A, const Tensor& B, const OptionalTensor& Ainvs,
                          const OptionalTensor& Binvs, bool use_fast_accum, const Tensor& output) {
  Call call("f8f8bf16_cublas", A);
  cublas(call, A, B, Ainvs, Binvs, use_fast_accum).run_into(output);
}

Tensor multiply_blocks(Call& call, const Tensor& XQ, const Tensor& WQ, const Tensor& x_scale,
                       const Tensor& w_scale, int64_t block_m, int64_t block_n, int64_t block_k,
                       bool k_first) {
  Product product = fp8_product(call, kFp8Blocks, XQ, WQ);
  Gemm& g = product.gemm;
  g.x_blocks = product.block_scales(x_scale, "x_scale", g.m, block_m, block_k, k_first);
  g.w_blocks = product.block_scales(w_scale, "w_scale", g.n, block_n, block_k, k_first);
  return product.run();
}

Tensor f8f8bf16_blockwise(const Tensor& XQ, const Tensor& WQ, const Tensor& x_scale,
                          const Tensor& w_scale, int64_t block_m, int64_t block_n,
                          int64_t block_k) {
  Call call("f8f8bf16_blockwise", XQ);
  check_positive(call, block_m, "block_m");
  check_positive(call, block_n, "block_n");
  check_positive(call, block_k, "block_k");
  return multiply_blocks(call, XQ, WQ, x_scale, w_scale, block_m, block_n, block_k, false);
}

Tensor f8f8bf16_groupwise(const Tensor& XQ, const Tensor& WQ, const Tensor& x_scale,
                          const Tensor& w_scale) {
  Call call("f8f8bf16_groupwise", XQ);
  return multiply_blocks(call, XQ, WQ, x_scale, w_scale, 1, 128, 128, true);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "f8f8bf16_rowwise(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor? bias=None, "
      "bool use_fast_accum=True) -> Tensor");
  m.def(
      "f8f8bf16_rowwise_out(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, "
      "Tensor(a!) output, Tensor? bias=None, bool use_fast_accum=True) -> ()");
  m.def(
      "_f8f8bf16_rowwise_batched(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, "
      "Tensor? bias, bool use_fast_accum) -> Tensor");
  m.def(
      "_into_f8f8bf16_rowwise_batched(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, "
      "Tensor? bias, bool use_fast_accum, Tensor(a!) output) -> ()");
  m.def(
      "f8f8bf16_rowwise_grouped_stacked(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, "
      "Tensor M_sizes) -> Tensor");
  m.def("f8f8bf16(Tensor XQ, Tensor WQ, Tensor scale, bool use_fast_accum=True) -> Tensor");
  m.def(
      "f8f8bf16_tensorwise(Tensor XQ, Tensor WQ, float scale, bool use_fast_accum=True) -> Tensor");
  m.def(
      "_f8f8bf16_cublas(Tensor A, Tensor B, Tensor? Ainvs, Tensor? Binvs, bool use_fast_accum) "
      "-> Tensor");
  m.def(
      "_into_f8f8bf16_cublas(Tensor A, Tensor B, Tensor? Ainvs, Tensor? Binvs, bool "
      "use_fast_accum, "
      "Tensor(a!) output) -> ()");
  m.def(
      "f8f8bf16_blockwise(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, int block_m=128, "
      "int block_n=128, int block_k=128) -> Tensor");
  m.def("f8f8bf16_groupwise(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale) -> Tensor");
}
OPRACK_IMPL("f8f8bf16_rowwise", f8f8bf16_rowwise)
OPRACK_IMPL("f8f8bf16_rowwise_out", f8f8bf16_rowwise_out)
OPRACK_IMPL("_f8f8bf16_rowwise_batched", f8f8bf16_rowwise_batched)
OPRACK_IMPL("_into_f8f8bf16_rowwise_batched", into_f8f8bf16_rowwise_batched)
OPRACK_IMPL("f8f8bf16_rowwise_grouped_stacked", f8f8bf16_rowwise_grouped_stacked)
OPRACK_IMPL("f8f8bf16", f8f8bf16)
OPRACK_IMPL("f8f8bf16_tensorwise", f8f8bf16_tensorwise)
OPRACK_IMPL("_f8f8bf16_cublas", f8f8bf16_cublas)
OPRACK_IMPL("_into_f8f8bf16_cublas", into_f8f8bf16_cublas)
OPRACK_IMPL("f8f8bf16_blockwise", f8f8bf16_blockwise)
OPRACK_IMPL("f8f8bf16_groupwise", f8f8bf16_groupwise)

}  // namespace oprack
