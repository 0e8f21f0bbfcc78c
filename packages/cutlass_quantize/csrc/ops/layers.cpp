// One op for each layer, since the way to an op takes longer than its one or two launches.
#include "ops/checks.h"
#include "ops/layer_inputs.h"
#include "ops/product.h"

namespace oprack {
namespace {

void check_operands(const Call& call, const Tensor& input, const Tensor& WQ,
                    std::initializer_list<ScalarType> weight_dtypes) {
  check_float_rows(call, input, "input");
  call.check_dtype(WQ, "the weight", weight_dtypes);
  call.check_rank(WQ, "the weight", 2);
}

Tensor by_rows(Call& call, GemmPolicies policies, const Tensor& input, const Tensor& WQ,
               const Tensor& w_scale, const OptionalTensor& bias) {
  const QuantizedInput x(call, policies, input.sizes());
  Product product(call, policies, *x.codes, "the input", WQ, "the weight");
  x.describe(product.gemm);
  product.may_scale_operands = true;
  product.gemm.w_scale = product.channel_scales(w_scale, "weight_scale");
  product.set_bias(bias);
  x.fill(call, input);
  return product.run();
}

Tensor fp8_linear(const Tensor& input, const Tensor& WQ, const Tensor& w_scale,
                  const OptionalTensor& bias) {
  Call call("Fp8Linear", input);
  check_operands(call, input, WQ, {ScalarType::Float8_e4m3fn, ScalarType::Float8_e5m2});
  return by_rows(call, kFp8, input, WQ, w_scale, bias);
}

Tensor int8_linear(const Tensor& input, const Tensor& WQ, const Tensor& w_scale,
                   const OptionalTensor& bias) {
  Call call("Int8Linear", input);
  check_operands(call, input, WQ, {ScalarType::Char});
  return by_rows(call, kInt8, input, WQ, w_scale, bias);
}

Tensor block_fp8_linear(const Tensor& input, const Tensor& WQ, const Tensor& w_scale,
                        const OptionalTensor& bias, int64_t block_n, int64_t block_k) {
  Call call("BlockFp8Linear", input);
  check_operands(call, input, WQ, {ScalarType::Float8_e4m3fn});
  check_positive(call, block_n, "block_n");
  check_positive(call, block_k, "block_k");
  const QuantizedInput x(call, kFp8Blocks, input.sizes(), block_k);
  Product product(call, kFp8Blocks, *x.codes, "the input", WQ, "the weight");
  Gemm& g = product.gemm;
  x.describe(g);
  g.w_blocks = product.block_scales(w_scale, "weight_scale", g.n, block_n, block_k, false);
  product.set_bias(bias);
  x.fill(call, input);
  return product.run();
}

Tensor int4_linear(const Tensor& input, const Tensor& W, const Tensor& scale, const Tensor& zero,
                   const OptionalTensor& bias, int64_t group_size, const OptionalTensor& order) {
  Call call("Int4Linear", input);
  check_float_rows(call, input, "input");
  const Int4Weights weights(call, {"the weight", "weight_scale", "weight_zero"}, W, scale, zero,
                            input.sizes().back(), group_size);
  if (order) check_shape(call, *order, "weight_order", {weights.width});
  const Tensor x = as_bf16(call, input);
  Product product(call, kBf16Int4, order ? reordered(call, x, *order, "weight_order") : x, weights);
  product.set_bias(bias);
  return product.run();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("_fp8_linear(Tensor input, Tensor WQ, Tensor w_scale, Tensor? bias) -> Tensor");
  m.def("_int8_linear(Tensor input, Tensor WQ, Tensor w_scale, Tensor? bias) -> Tensor");
  m.def(
      "_block_fp8_linear(Tensor input, Tensor WQ, Tensor w_scale, Tensor? bias, "
      "int block_n, int block_k) -> Tensor");
  m.def(
      "_int4_linear(Tensor input, Tensor W, Tensor scale, Tensor zero, Tensor? bias, "
      "int group_size, Tensor? order=None) -> Tensor");
}
OPRACK_IMPL("_fp8_linear", fp8_linear)
OPRACK_IMPL("_int8_linear", int8_linear)
OPRACK_IMPL("_block_fp8_linear", block_fp8_linear)
OPRACK_IMPL("_int4_linear", int4_linear)

}  // namespace oprack
