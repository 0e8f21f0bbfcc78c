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
  // Those of stacked weights: [groups, blocks down, blocks along k].
  BlockScales stacked_block_scales(const Tensor& scales, const char* name, int64_t block_rows,
                                   int64_t block_k);
  void set_bias(const OptionalTensor& bias, const char* name = "bias");
  // Whether the kernel takes `Activated::block_scales`. Only the outputs may change afterwards.
  bool can_quantize_activation();

  // The result keeps the leading dimensions of x, unless `flat`.
  Tensor run(bool flat = false);
  void run_into(const Tensor& output);
  void write();  // To the outputs that `gemm` has.

  Gemm gemm;
  bool of_experts = false;  // Which may gather, activate, and have any policies.
  // A layer's FP8 operands may be rounded to bf16 with their scales, which is a 16th of their
  // error.
  bool may_scale_operands = false;

 private:
  enum class Kernel { kTiled, kGrouped, kPortable, kSlabs };

  void set_sizes();
  void check_each_row(const Tensor& values, const char* name, int64_t count, const char* of) const;
  std::vector<int64_t> output_shape() const;
  void write(const Tensor& out);
  void run_on_host();
  void choose_kernel();
  bool is_direct() const;
  template <typename Device>
  void run_on_hopper(const Device& gpu);
  template <typename Device>
  void run_in_slabs(const Device& gpu);

  Call& call_;
  Tensor x_, w_;
  OptionalTensor bias_, out_;
  const char *x_name_ = "XQ", *w_name_ = "the weights";
  const Int4Weights* int4_ = nullptr;
  std::optional<Kernel> kernel_;
};

}  // namespace oprack
