// Fills `Fp8Rows` with rows that a kernel computes, a block of `plan_row_threads` threads each.
#pragma once

#include "oprack/codecs/fp8.cuh"
#include "oprack/codecs/fp8_rows_plan.h"

namespace oprack {

// For the whole block: a skipped row, and its scale, are zeros.
template <int kWidth>
__device__ __forceinline__ void zero_row(const Fp8Rows& out, int64_t row) {
  if (threadIdx.x == 0) out.scales[row] = 0;
  for (int64_t at = threadIdx.x * kWidth; at < out.width; at += blockDim.x * kWidth) {
    *reinterpret_cast<Bits<kWidth>*>(out.values + row * out.width + at) = {};
  }
}

// `Row` has `kWidth`, and `load(column)` and `values(loaded)` as a Source of HeldShare has them.
// Its `values` must give zeros for a `Loaded{}`.
template <typename Row>
class HeldRow {
 public:
  // Starts to read a row of `width` values, or to make one of zeros.
  __device__ __forceinline__ void load(const Row& row, int64_t width) { share_.load({row, width}); }

  // The largest magnitude in the row, ignoring NaN. The whole block calls it, after each `load`.
  __device__ __forceinline__ float find_amax() {
    return largest_in_block<kMaxRowThreads>(share_.find_amax());
  }

  // Writes the row times `factor`, a product whose largest magnitude is `amax`.
  __device__ __forceinline__ void write(const Fp8Rows& out, int64_t row, float factor, float amax,
                                        float limit) const {
    const float multiplier = fp8_multiplier(amax, limit);
    if (threadIdx.x == 0) out.scales[row] = 1.0f / multiplier;
    uint8_t* to = out.values + row * out.width;
    const auto rescale = [=](float x) { return x * factor * multiplier; };
    share_.each(out.width, [&](int64_t at, const auto& values) {
      if (at < out.width) quantize<__NV_E4M3>(values, rescale).store(to + at);
    });
  }

 private:
  struct Source {
    using Loaded = typename Row::Loaded;
    Row row;
    int64_t end;

    __device__ __forceinline__ static int place(int i) {
      return (i * blockDim.x + threadIdx.x) * Row::kWidth;
    }
    __device__ __forceinline__ static unsigned step() { return blockDim.x * Row::kWidth; }
    __device__ __forceinline__ Loaded load(int64_t at) const {
      return at < end ? row.load(at) : Loaded{};
    }
    __device__ __forceinline__ static auto values(const Loaded& loaded) {
      return Row::values(loaded);
    }
  };

  HeldShare<Source, kHeldVectors> share_;
};

}  // namespace oprack
