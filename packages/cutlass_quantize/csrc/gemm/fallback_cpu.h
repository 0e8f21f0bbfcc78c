#pragma once

#include "gemm/fallback.h"
#include "oprack/parallel_cpu.h"
#include "oprack/simd_cpu.h"

namespace oprack {

template <typename Step>
void step_cpu(int rows, int width, const Step& step) {
  parallel_each(rows, width, [&](int64_t row) {
    vectorized([&, step] {
      for (int column = 0; column < width; ++column) step(row, column);
    });
  });
}

}  // namespace oprack
