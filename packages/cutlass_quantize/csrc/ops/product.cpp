#include "ops/product.h"

#include "oprack/ops/fp8.h"
#include "ops/checks.h"

namespace oprack {

Product::Product(Call& call, GemmPolicies policies, const Tensor& x, const char* x_name,
                 const Tensor& w, const char* w_name)
    : gemm{.policies = policies}, call_(call), x_(x), w_(w), x_name_(x_name), w_name_(w_name) {
  call.check(x.dim() >= 1 && x.sizes().back() == w.sizes().back(), x_name, " of shape ", ShapeOf{x},
             " and ", w_name, " of shape ", ShapeOf{w}, " must agree in their last dimension");
  gemm.x_is_e5m2 = x.scalar_type() == ScalarType::Float8_e5m2;
  gemm.w_is_e5m2 = w.scalar_type() == ScalarType::Float8_e5m2;
  set_sizes();
}

Product::Product(Call& call, GemmPolicies policies, const Tensor& x, const Int4Weights& w)
    : gemm{.policies = policies}, call_(call), x_(x), w_(w.packed), int4_(&w) {
  gemm.int4.size = w.group_size;
  set_sizes();
}

void Product::set_sizes() {
  const int64_t groups = w_.dim() == 3 ? w_.size(0) : 1, n = w_.size(w_.dim() - 2);
  const int64_t m = leading_size(x_), k = x_.sizes().back();
  check_size(call_, m, "M");
  check_size(call_, k, "K");
  check_size(call_, std::max(groups, int64_t{1}) * n, w_.dim() == 3 ? "G * N" : "N");
  check_size(call_, groups, "G");
  gemm.m = m, gemm.n = n, gemm.k = k, gemm.groups.count = groups;
}

void Product::check_each_row(const Tensor& values, const char* name, int64_t count,
                             const char* of) const {
  call_.check_float(values, name);
  call_.check(values.numel() == count, name, " must have ", count, " elements, one per row of ", of,
              ", but has shape ", ShapeOf{values});
}

RowScales Product::token_scales(const Tensor& scales, const char* name) {
  check_each_row(scales, name, gemm.m, x_name_);
  return {call_.floats(scales)};
}

RowScales Product::channel_scales(const Tensor& scales, const char* name) {
  check_each_row(scales, name, leading_size(w_), w_name_);
  return {call_.floats(scales)};
}

RowScales Product::one_scale(const Tensor& scale, const char* name) {
  return {one_float(call_, scale, name), 0};
}

BlockScales Product::block_scales(const Tensor& scales, const char* name, int rows,
                                  int64_t block_rows, int64_t block_k, bool k_first) {
  const int height = clamp(rows, 1, block_rows), depth = clamp(gemm.k, 1, block_k);
  const int down = ceil_div(rows, height), along = ceil_div(gemm.k, depth);
  call_.check_float(scales, name);
  check_shape(call_, scales, name, {k_first ? along : down, k_first ? down : along});
  check_size(call_, scales.numel(), "the number of scales");
  return {call_.floats(scales), height, depth, k_first ? 1 : along, k_first ? down : 1};
}

BlockScales Product::stacked_block_scales(const Tensor& scales, const char* name,
                                          int64_t block_rows, int64_t block_k) {
  const int height = std::min<int64_t>(block_rows, INT32_MAX), depth = clamp(gemm.k, 1, block_k);
  const int down = ceil_div(gemm.n, height), along = ceil_div(gemm.k, depth);
  call_.check_float(scales, name);
  check_shape(call_, scales, name, {gemm.groups.count, down, along});
  check_size(call_, scales.numel(), "the number of scales");
  return {call_.floats(scales), height, depth, along, 1, gemm.groups.count ? down * along : 0};
}

void Product::set_bias(const OptionalTensor& bias, const char* name) {
  if (!bias) return;
  check_each_row(*bias, name, leading_size(w_), w_name_);
  bias_ = bias;
  gemm.bias = call_.data(*bias);
  gemm.bias_dtype = to_dtype(bias->scalar_type());
}

std::vector<int64_t> Product::output_shape() const {
  std::vector<int64_t> shape = x_.sizes().vec();
  shape.back() = gemm.n;
  return shape;
}

Tensor Product::run(bool flat) {
  const Tensor out = flat ? call_.empty({gemm.m, gemm.n}, ScalarType::BFloat16)
                          : call_.empty(output_shape(), ScalarType::BFloat16);
  write(out);
  return out;
}

void Product::run_into(const Tensor& output) {
  call_.check_dtype(output, "output", {ScalarType::BFloat16});
  call_.check(output.sizes().equals(output_shape()) || output.sizes().equals({gemm.m, gemm.n}),
              "output of shape ", ShapeOf{output}, " does not fit ", x_name_, " of shape ",
              ShapeOf{x_}, " and N = ", gemm.n);
  // The CPU allocates for each group, and lack of memory must not leave only some of them written.
  if (output.is_contiguous() && (call_.on_gpu() || gemm.groups.count <= 1)) return write(output);
  call_.copy(output, torch::stable::view(run(), output.sizes()));
}

void Product::write(const Tensor& out) {
  out_ = out;
  gemm.out = out.mutable_data_ptr();
  write();
}

}  // namespace oprack
