// Quantizing to FP8 on the GPU. Its two passes find the largest magnitude, and cast.
#pragma once

#include <cuda_fp8.h>

#include "oprack/codecs/fp8.h"
#include "oprack/vector.cuh"
#include "oprack/warp.cuh"

namespace oprack {

// The largest magnitude, ignoring NaN. 16-bit types are compared two at a time.
template <template <typename, int> class Values, typename T, int kWidth>
__device__ __forceinline__ float magnitude(const Values<T, kWidth>& x) {
  if constexpr (sizeof(T) == 2 && kWidth > 1) {
    using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
    const Pair* pairs = reinterpret_cast<const Pair*>(&x.raw);
    Pair most = __habs2(pairs[0]);
#pragma unroll
    for (int i = 1; i < kWidth / 2; ++i) most = __hmax2(most, __habs2(pairs[i]));
    return fmaxf(static_cast<float>(most.x), static_cast<float>(most.y));
  } else {
    float most = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) most = fmaxf(most, fabsf(static_cast<float>(x[i])));
    return most;
  }
}

// Casts `rescale(x[i])`, rounding to nearest even and saturating.
template <__nv_fp8_interpretation_t kFormat, template <typename, int> class Values, typename T,
          int kWidth, typename Rescale>
__device__ __forceinline__ Vector<uint8_t, kWidth> quantize(const Values<T, kWidth>& x,
                                                            Rescale rescale) {
  Vector<uint8_t, kWidth> q;
  if constexpr (kWidth == 1) {
    q[0] = __nv_cvt_float_to_fp8(rescale(static_cast<float>(x[0])), __NV_SATFINITE, kFormat);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      const float2 pair{rescale(static_cast<float>(x[i])), rescale(static_cast<float>(x[i + 1]))};
      reinterpret_cast<uint16_t*>(&q.raw)[i / 2] =
          __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, kFormat);
    }
  }
  return q;
}

// The largest `amax` in each group of adjacent threads: part of a warp, or whole warps. The whole
// block calls it, once.
__device__ __forceinline__ float largest_in_group(float amax, int group_size) {
  __shared__ uint32_t by_warp[kWarp];
  if (group_size < kWarp)
    return reduce_lanes(amax, group_size, [](float a, float b) { return fmaxf(a, b); });
  const uint32_t bits = largest_bits_in_warp(amax);
  if (group_size == kWarp) return __uint_as_float(bits);
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = bits;
  __syncthreads();
  const int peer = (threadIdx.x & -group_size) / kWarp + (threadIdx.x & (group_size / kWarp - 1));
  return __uint_as_float(__reduce_max_sync(~0u, by_warp[peer]));
}

// The same for the whole block, which may have any number of warps, and call it again.
template <int kMostThreads>
__device__ __forceinline__ float largest_in_block(float amax) {
  __shared__ uint32_t by_warp[kMostThreads / kWarp];
  const uint32_t bits = largest_bits_in_warp(amax);
  const int lane = threadIdx.x % kWarp;
  __syncthreads();  // The last call's maxima have been read.
  if (lane == 0) by_warp[threadIdx.x / kWarp] = bits;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(~0u, lane < blockDim.x / kWarp ? by_warp[lane] : 0));
}

// One thread's share of the values that have one scale. It keeps `kHeld` vectors in registers
// between the two passes, and reads any others twice. A Source has
//   place(i), step()  where the thread's vector i lies, and how far apart its vectors are;
//   end               the place from which there are only zeros;
//   load(place)       which only reads, so that several reads can be in flight; and
//   values(loaded)    which makes a vector of what was read.
template <typename Source, int kHeld>
class HeldShare {
 public:
  __device__ __forceinline__ void load(const Source& source) {
    source_ = source;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) loaded_[i] = source.load(source.place(i));
  }

  // The share's largest magnitude, ignoring NaN. Call it after each `load`. The held vectors come
  // last, or the compiler would wait for some before it has asked for all.
  __device__ __forceinline__ float find_amax() {
    float amax = 0;
#pragma unroll 2
    for (int64_t at = source_.place(kHeld); at < source_.end; at += source_.step()) {
      amax = fmaxf(amax, magnitude(Source::values(source_.load(at))));
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      held_[i] = Source::values(loaded_[i]);
      amax = fmaxf(amax, magnitude(held_[i]));
    }
    return amax;
  }

  // Calls `write(place, values)` for the held vectors, and for all others before `end`.
  template <typename Write>
  __device__ __forceinline__ void each(int64_t end, const Write& write) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) write(source_.place(i), held_[i]);
#pragma unroll 1
    for (int64_t at = source_.place(kHeld); at < end; at += source_.step()) {
      write(at, Source::values(source_.load(at)));
    }
  }

 private:
  using Loaded = decltype(std::declval<Source>().load(0));

  Source source_;
  Loaded loaded_[kHeld];
  decltype(Source::values(Loaded{})) held_[kHeld];
};

}  // namespace oprack
