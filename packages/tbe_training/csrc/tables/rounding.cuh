#pragma once

#include "lookup/floats.cuh"
#include "tables/rounding.h"

namespace oprack {

// The `column_noise` of adjacent columns.
template <int kWidth>
struct alignas(kWidth * sizeof(uint32_t)) Noises {
  uint32_t columns[kWidth];

  __device__ __forceinline__ static Noises from(int column) {
    Noises noises;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) noises.columns[i] = column_noise(column + i);
    return noises;
  }
};

// `Floats::store` to a 16-bit dtype, with stochastic rounding.
template <int kWidth>
__device__ __forceinline__ void store_dithered(const Floats<kWidth>& values, char* row, int column,
                                               DType dtype, uint32_t noise,
                                               const Noises<kWidth>& noises) {
  Floats<kWidth> rounded;
  if (dtype == DType::kFloat16) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      rounded[i] = dither<DType::kFloat16>(values[i], noise * noises.columns[i]);
    }
    rounded.store(row, column, DType::kFloat16);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      rounded[i] = dither<DType::kBFloat16>(values[i], noise * noises.columns[i]);
    }
    rounded.store(row, column, DType::kBFloat16);
  }
}

}  // namespace oprack
