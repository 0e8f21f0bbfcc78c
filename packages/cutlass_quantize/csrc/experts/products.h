// The matrix products of an experts layer's backward, for every GPU from sm_80 on.
#pragma once

#include "gemm/gemm.h"

namespace oprack {

// out[e] = a[rows of e]^T @ b[rows of e], which is zero for an expert without rows. All are bf16,
// and their rows split into aligned vectors.
struct WeightGradient {
  Matrix a, b;
  int experts;
  const int32_t* ends;  // Of each expert's rows.
  void* out;            // Contiguous [experts, a.width, b.width].
};

void launch_weight_gradient(const Gpu& gpu, const WeightGradient& problem);

// For a grouped bf16 GEMM with `w_is_transposed`, whose rows split into aligned vectors. It leaves
// the rows alone that belong to no group.
void launch_input_gradient(const Gpu& gpu, const Gemm& problem);

}  // namespace oprack
