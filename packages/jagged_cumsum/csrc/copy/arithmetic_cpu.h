#pragma once

#include "copy/arithmetic.h"
#include "oprack/simd_cpu.h"
#include "sparse/segment_copy_cpu.h"

namespace oprack {

template <typename T, typename Layout>
void segment_arithmetic_cpu(const SegmentArithmetic& job, const Layout& layout) {
  const int64_t width = job.copy.row_bytes / sizeof(T);
  const auto combine = [&](Range rows, auto fetched) {
    const T* operand = static_cast<const T*>(job.operand) + rows.begin * width;
    T* to = static_cast<T*>(job.copy.output) + rows.begin * width;
    vectorized([=, count = rows.size() * width, multiplies = job.multiplies] {
#pragma GCC ivdep
      for (int64_t i = 0; i < count; ++i) to[i] = combined<T>(operand[i], fetched(i), multiplies);
    });
  };
  const auto move = [&](int64_t first, Range rows) {
    const T* from = static_cast<const T*>(job.copy.source) + first * width;
    combine(rows, [from](int64_t i) { return from[i]; });
  };
  const auto pad = [&](Range rows) { combine(rows, [](int64_t) { return T{}; }); };
  segment_copy_detail::walk_cpu(layout, job.copy.rows, width, move, pad);
}

}  // namespace oprack
