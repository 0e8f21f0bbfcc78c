#pragma once

#include "oprack/simd_cpu.h"
#include "sums/sums.h"

namespace oprack {

// Long runs keep several sums going, in a fixed order, so that vector instructions can add them.
template <typename T>
SumOf<T> sum_cpu(const T* values, int64_t count) {
  constexpr int kSums = std::is_same_v<T, int64_t> ? 2 : 16;
  SumOf<T> total = 0;
  const int64_t bulk = count < 64 ? 0 : count / kSums * kSums;
  if (bulk > 0) {
    vectorized([&] {
      SumOf<T> sums[kSums] = {};
      for (int64_t i = 0; i < bulk; i += kSums) {
        for (int k = 0; k < kSums; ++k) sums[k] += upconvert(values[i + k]);
      }
      for (const SumOf<T> sum : sums) total += sum;
    });
  }
  for (int64_t i = bulk; i < count; ++i) total += upconvert(values[i]);
  return total;
}

}  // namespace oprack
