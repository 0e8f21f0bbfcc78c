// One row on its way to FP8, in the registers of a block of `plan_row_threads` threads.
#pragma once

#include "fp8_rows.h"
#include "oprack/fp8.cuh"
#include "oprack/warp.cuh"

namespace oprack {

// For the whole block: a skipped row, and its scale, are zeros.
template <int kWidth>
__device__ __forceinline__ void zero_row(const Fp8Rows& out, int64_t row) {
  if (threadIdx.x == 0) out.scales[row] = 0;
  for (int64_t at = threadIdx.x * kWidth; at < out.width; at += blockDim.x * kWidth) {
    *reinterpret_cast<Bits<kWidth>*>(out.values + row * out.width + at) = {};
  }
}

// A Source has `load(column)`, which only reads, so that several reads can be in flight, and
// `values(loaded)`, which gives `kWidth` values, or zeros for a `Loaded{}`.
template <typename Source>
class HeldRow {
 public:
  // Starts to read a row of `width` values, or to make one of zeros.
  __device__ __forceinline__ void load(const Source& source, int64_t width) {
    source_ = source;
    width_ = width;
#pragma unroll
    for (int i = 0; i < kHeldVectors; ++i) {
      loaded_[i] = column(i) < width ? source.load(column(i)) : Loaded{};
    }
  }

  // The largest magnitude in the row, ignoring NaN. The whole block calls it, after each `load`.
  __device__ __forceinline__ float find_amax() {
    __shared__ uint32_t by_warp[kMaxRowThreads / kWarp];
    float amax = 0;
#pragma unroll
    for (int i = 0; i < kHeldVectors; ++i) {
      held_[i] = Source::values(loaded_[i]);
      amax = fmaxf(amax, magnitude(held_[i]));
    }
    for (int64_t at = column(kHeldVectors); at < width_; at += blockDim.x * kWidth) {
      amax = fmaxf(amax, magnitude(Source::values(source_.load(at))));
    }
    const uint32_t bits = largest_bits_in_warp(amax);
    const int lane = threadIdx.x % kWarp;
    __syncthreads();  // The last row's maxima have been read.
    if (lane == 0) by_warp[threadIdx.x / kWarp] = bits;
    __syncthreads();
    return __uint_as_float(__reduce_max_sync(~0u, lane < blockDim.x / kWarp ? by_warp[lane] : 0));
  }

  // Writes the row times `factor`, a product whose largest magnitude is `amax`.
  __device__ __forceinline__ void write(const Fp8Rows& out, int64_t row, float factor, float amax,
                                        float limit) const {
    const float multiplier = fp8_multiplier(amax, limit);
    if (threadIdx.x == 0) out.scales[row] = 1.0f / multiplier;
    uint8_t* to = out.values + row * out.width;
    const auto rescale = [=](float x) { return x * factor * multiplier; };
#pragma unroll
    for (int i = 0; i < kHeldVectors; ++i) {
      if (column(i) < out.width) quantize<__NV_E4M3>(held_[i], rescale).store(to + column(i));
    }
    for (int64_t at = column(kHeldVectors); at < out.width; at += blockDim.x * kWidth) {
      const Values values = Source::values(at < width_ ? source_.load(at) : Loaded{});
      quantize<__NV_E4M3>(values, rescale).store(to + at);
    }
  }

 private:
  static constexpr int kWidth = Source::kWidth;
  using Loaded = typename Source::Loaded;
  using Values = decltype(Source::values(Loaded{}));

  __device__ __forceinline__ static int column(int i) {
    return (i * blockDim.x + threadIdx.x) * kWidth;
  }

  Source source_;
  int64_t width_;
  Loaded loaded_[kHeldVectors];
  Values held_[kHeldVectors];
};

}  // namespace oprack
