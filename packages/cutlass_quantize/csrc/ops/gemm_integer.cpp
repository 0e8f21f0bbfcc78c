// The GEMMs with INT8 operands or INT4 weights.
#include "ops/checks.h"
#include "ops/layer_inputs.h"
#include "ops/product.h"

namespace oprack {
namespace {

Product int8_product(Call& call, const Tensor& XQ, const Tensor& WQ) {
  call.check_dtype(XQ, "XQ", {ScalarType::Char});
  call.check_dtype(WQ, "WQ", {ScalarType::Char});
  call.check_rank(WQ, "WQ", 2);
  return {call, kInt8, XQ, "XQ", WQ, "WQ"};
}

Tensor i8i8bf16(const Tensor& XQ, const Tensor& WQ, double scale, int64_t /*split_k*/) {
  Call call("i8i8bf16", XQ);
  Product product = int8_product(call, XQ, WQ);
  product.gemm.alpha = scale;
  return product.run();
}

Tensor i8i8bf16_dynamic(const Tensor& XQ, const Tensor& WQ, const Tensor& scale,
                        int64_t /*split_k*/) {
  Call call("i8i8bf16_dynamic", XQ);
  Product product = int8_product(call, XQ, WQ);
  product.gemm.w_scale = product.one_scale(scale, "scale");
  return product.run();
}

Tensor bf16i4bf16_rowwise(const Tensor& X, const Tensor& W, const Tensor& w_scale_group,
                          const Tensor& w_zero_group, const OptionalTensor& bias,
                          std::optional<int64_t> group_size) {
  Call call("bf16i4bf16_rowwise", X);
  check_float_rows(call, X, "X");
  const Int4Weights weights(call, {"W", "w_scale_group", "w_zero_group"}, W, w_scale_group,
                            w_zero_group, X.sizes().back(), group_size);
  Product product(call, kBf16Int4, as_bf16(call, X), weights);
  product.set_bias(bias);
  return product.run(/*flat=*/true);
}

Tensor f8i4bf16_rowwise(const Tensor& XQ, const Tensor& WQ, const Tensor& x_scale,
                        const Tensor& w_scale, const Tensor& w_zp,
                        std::optional<int64_t> group_size) {
  Call call("f8i4bf16_rowwise", XQ);
  call.check_dtype(XQ, "XQ", {ScalarType::Float8_e4m3fn});
  call.check_rows(XQ, "XQ");
  const Int4Weights weights(call, {"WQ", "w_scale", "w_zp"}, WQ, w_scale, w_zp, XQ.sizes().back(),
                            group_size);
  Product product(call, kFp8Int4, XQ, weights);
  product.gemm.x_scale = product.token_scales(x_scale, "x_scale");
  return product.run(/*flat=*/true);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("i8i8bf16(Tensor XQ, Tensor WQ, float scale, int split_k=1) -> Tensor");
  m.def("i8i8bf16_dynamic(Tensor XQ, Tensor WQ, Tensor scale, int split_k=1) -> Tensor");
  m.def(
      "bf16i4bf16_rowwise(Tensor X, Tensor W, Tensor w_scale_group, Tensor w_zero_group, "
      "Tensor? bias=None, int? group_size=None) -> Tensor");
  m.def(
      "f8i4bf16_rowwise(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor w_zp, "
      "int? group_size=None) -> Tensor");
}
OPRACK_IMPL("i8i8bf16", i8i8bf16)
OPRACK_IMPL("i8i8bf16_dynamic", i8i8bf16_dynamic)
OPRACK_IMPL("bf16i4bf16_rowwise", bf16i4bf16_rowwise)
OPRACK_IMPL("f8i4bf16_rowwise", f8i4bf16_rowwise)

}  // namespace oprack
