#pragma once

#include "gemm/shape.h"

namespace oprack::grouped {

// Its tiles are wide and k is not split, so a few tokens leave too many SMs without work, at the
// start or in the last wave. The portable kernel is quicker then.
inline bool pays(const GemmShape& shape, int sm_count) {
  const double hit = shape.groups_hit(), waves = hit * ceil_div(shape.n, 256) / sm_count;
  return shape.m > 16 * hit || waves >= 3 || waves >= 0.9 * std::ceil(waves);
}

// For transposed weights. With more rows for each expert, torch's larger tiles are quicker.
inline bool pays_transposed(int64_t rows, int64_t experts) { return rows <= 512 * experts; }

}  // namespace oprack::grouped
