// What a layer makes of its input before the GEMM.
#pragma once

#include "gemm/gemm.h"
#include "oprack/ops/call.h"
#include "quantize/reorder.h"

namespace oprack {

// Room for the input's codes and scales, in one allocation.
class QuantizedInput {
 public:
  // `block_k` counts only if the policies scale blocks.
  QuantizedInput(Call& call, GemmPolicies policies, Sizes sizes, int64_t block_k = 0);

  void describe(Gemm& gemm) const;
  void fill(Call& call, const Tensor& input) const;

  OptionalTensor codes;
  float* scales;

 private:
  OptionalTensor both_;
  int64_t rows_ = 1, depth_ = 0;  // The latter is 0 with a scale for each row.
};

inline Tensor as_bf16(Call& call, const Tensor& x) {
  return x.scalar_type() == ScalarType::BFloat16 ? x : call.converted(x, ScalarType::BFloat16);
}

// With its columns in `order`. Without `pairs`, the result has the shape of `x`.
Tensor reordered(Call& call, const Tensor& x, const Tensor& order, const char* name,
                 const ExpertRows& pairs = {});

}  // namespace oprack
