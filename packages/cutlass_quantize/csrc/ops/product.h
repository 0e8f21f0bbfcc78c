// A GEMM call, which its binding fills in argument by argument and then runs.
#pragma once

#include "ops/int4_weights.h"

namespace oprack {

class Product {
 public:
  // The last dimension of `x` is k. `w` is [n, k], or [groups, n, k]; its dtype has been checked.
  Product(Call& call, GemmPolicies policies, const Tensor& x, const char* x_name, const Tensor& w,
          const char* w_name);
  Product(Call& call, GemmPolicies policies, const Tensor& x, const Int4Weights& w);

  RowScales token_scales(const Tensor& scales, const char* name);
  RowScales channel_scales(const Tensor& scales, const char* name);
  RowScales one_scale(const Tensor& scale, const char* name);
  // Of the blocks of an operand with these rows: [blocks down, blocks along k], or the transpose.
  BlockScales block_scales(const Tensor& scales, const char* name, int rows, int64_t block_rows,
                           int64_t block_k, bool k_first);
  void set_bias(const OptionalTensor& bias);

  // The result keeps the leading dimensions of x, unless `flat`.
  Tensor run(bool flat = false);
  void run_into(const Tensor& output);

  Gemm gemm;

 private:
  void set_sizes(int64_t groups, int64_t n);
  void check_each_row(const Tensor& values, const char* name, int64_t count, const char* of) const;
  std::vector<int64_t> output_shape() const;
  void write(const Tensor& out);
  const char* why_not_on_hopper() const;
  template <typename Device>
  void run_on_hopper(const Device& gpu);
  void dequantize_and_multiply(const Tensor& out);

  Call& call_;
  Tensor x_, w_;
  OptionalTensor bias_;
  const char *x_name_ = "XQ", *w_name_ = "the weights";
  const Int4Weights* int4_ = nullptr;
};

}  // namespace oprack
