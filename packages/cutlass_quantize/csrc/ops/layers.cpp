// One op for each layer, since the way to an op takes longer than its one or two launches.
#include "oprack/parallel_cpu.h"
#include "ops/checks.h"
#include "ops/product.h"
#include "ops/quantize_tiles.h"
#include "quantize/reorder.h"

namespace oprack {
namespace {

// Room for the input's codes and scales, in one allocation.
struct QuantizedInput {
  QuantizedInput(Call& call, const Tensor& input, ScalarType dtype, int64_t scales_per_row) {
    const int64_t rows = leading_size(input), code_bytes = round_up(input.numel(), 128);
    check_size(call, rows, "M");
    check_size(call, rows * scales_per_row, "the number of scales");
    both = call.empty({code_bytes + 4 * rows * scales_per_row}, dtype);
    codes = Call::start_of(*both, input.sizes());
    scales = reinterpret_cast<float*>(static_cast<char*>(both->mutable_data_ptr()) + code_bytes);
  }

  OptionalTensor both, codes;
  float* scales;
};

void check_operands(const Call& call, const Tensor& input, const Tensor& WQ,
                    std::initializer_list<ScalarType> weight_dtypes) {
  check_float_rows(call, input, "input");
  call.check_dtype(WQ, "the weight", weight_dtypes);
  call.check_rank(WQ, "the weight", 2);
}

Tensor by_rows(Call& call, GemmPolicies policies, ScalarType dtype, const Tensor& input,
               const Tensor& WQ, const Tensor& w_scale, const OptionalTensor& bias) {
  const QuantizedInput x(call, input, dtype, 1);
  Product product(call, policies, *x.codes, "the input", WQ, "the weight");
  product.gemm.x_scale = {x.scales};
  product.gemm.w_scale = product.channel_scales(w_scale, "weight_scale");
  product.set_bias(bias);
  quantize_rows(call, input, {}, *x.codes, x.scales);
  return product.run();
}

Tensor fp8_linear(const Tensor& input, const Tensor& WQ, const Tensor& w_scale,
                  const OptionalTensor& bias) {
  Call call("Fp8Linear", input);
  check_operands(call, input, WQ, {ScalarType::Float8_e4m3fn, ScalarType::Float8_e5m2});
  return by_rows(call, kFp8, ScalarType::Float8_e4m3fn, input, WQ, w_scale, bias);
}

Tensor int8_linear(const Tensor& input, const Tensor& WQ, const Tensor& w_scale,
                   const OptionalTensor& bias) {
  Call call("Int8Linear", input);
  check_operands(call, input, WQ, {ScalarType::Char});
  return by_rows(call, kInt8, ScalarType::Char, input, WQ, w_scale, bias);
}

Tensor block_fp8_linear(const Tensor& input, const Tensor& WQ, const Tensor& w_scale,
                        const OptionalTensor& bias, int64_t block_n, int64_t block_k) {
  Call call("BlockFp8Linear", input);
  check_operands(call, input, WQ, {ScalarType::Float8_e4m3fn});
  check_positive(call, block_n, "block_n");
  check_positive(call, block_k, "block_k");
  const int64_t k = input.sizes().back(), depth = clamp(k, 1, block_k);
  const QuantizedInput x(call, input, ScalarType::Float8_e4m3fn, ceil_div(k, depth));
  Product product(call, kFp8Blocks, *x.codes, "the input", WQ, "the weight");
  Gemm& g = product.gemm;
  g.x_blocks = {.data = x.scales, .depth = int(depth), .row_stride = 1, .depth_stride = g.m};
  g.w_blocks = product.block_scales(w_scale, "weight_scale", g.n, block_n, block_k, false);
  product.set_bias(bias);
  quantize_blocks(call, input, 1, depth, {}, /*k_major=*/false, *x.codes, x.scales);
  return product.run();
}

Tensor reordered(Call& call, const Tensor& x, const Tensor& order) {
  const IndexView columns = call.indices(order, "weight_order");
  call.check(order.sizes().equals({x.sizes().back()}), "weight_order must have shape [",
             x.sizes().back(), "], but has shape ", ShapeOf{order});
  const Tensor result = call.empty(x.sizes(), x.scalar_type());
  const ReorderColumns p{call.matrix(x), columns, static_cast<uint16_t*>(result.mutable_data_ptr()),
                         call.errors("weight_order[{0}] is {1}, outside [0, {2})")};
  call.run([&] { parallel_each(p.jobs(), ReorderColumns::kRows, p); },
           [&](const auto& gpu) { launch_reorder_columns(gpu, p); });
  return result;
}

Tensor int4_linear(const Tensor& input, const Tensor& W, const Tensor& scale, const Tensor& zero,
                   const OptionalTensor& bias, int64_t group_size, const OptionalTensor& order) {
  Call call("Int4Linear", input);
  check_float_rows(call, input, "input");
  const Int4Weights weights(call, {"the weight", "weight_scale", "weight_zero"}, W, scale, zero,
                            input.sizes().back(), group_size);
  const bool is_bf16 = input.scalar_type() == ScalarType::BFloat16;
  const Tensor x = is_bf16 ? input : call.converted(input, ScalarType::BFloat16);
  Product product(call, kBf16Int4, order ? reordered(call, x, *order) : x, weights);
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
