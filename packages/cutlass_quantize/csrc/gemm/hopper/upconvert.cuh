// Turns a stage's packed INT4 weights into the registers that wgmma takes.
#pragma once

#include <cuda_fp8.h>

#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/wgmma.cuh"
#include "gemm/upconvert.cuh"
#include "oprack/vector.cuh"

namespace oprack {

inline constexpr int kUpconvertedDepth = 32;  // Columns in 16 bytes, and in the smallest group.

// Each of these two upconverts one group of one row. Four lanes share each 32 columns, and
// `upconvert` calls `put(i, bits)` for each register of this lane.
template <typename Scale>
struct ToBf16 {
  static constexpr int kRegisters = 4;
  Scale scale, zero;

  __device__ __forceinline__ void set(Scale new_scale, Scale new_zero) {
    scale = new_scale, zero = new_zero;
  }

  template <typename Put>
  __device__ __forceinline__ void upconvert(const uint8_t* from, Put put) const {
    const auto words = Vector<uint32_t, 4>::load(reinterpret_cast<const uint32_t*>(from));
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) {
      const uint32_t byte = __byte_perm(words[i], 0, 0x4440 + threadIdx.x % 4);
      __nv_bfloat162 pair = nibbles_to_bf16(byte * 0x1001);  // The high nibble comes to bit 16.
      if constexpr (std::is_same_v<Scale, BFloat16>) {
        pair = __hfma2(pair, {scale, scale}, {zero, zero});
      } else {
        pair = __floats2bfloat162_rn(fmaf(pair.x, scale, zero), fmaf(pair.y, scale, zero));
      }
      put(i, reinterpret_cast<const uint32_t&>(pair));
    }
  }
};

// Conversions to FP8 are slow, so each lane makes 4 of the 16 possible weights, and all look up.
struct ToFp8 {
  static constexpr int kRegisters = 2;
  uint32_t table[4];

  __device__ __forceinline__ void set(float scale, float zero) {
    const float first = int(threadIdx.x % 4 * 4 ^ 8) - 8;
    const auto pair = [&](float q) {
      const float2 weights{fmaf(q, scale, zero), fmaf(q + 1, scale, zero)};
      return __nv_cvt_float2_to_fp8x2(weights, __NV_SATFINITE, __NV_E4M3);
    };
    const uint32_t own = __byte_perm(pair(first), pair(first + 2), 0x5410);
#pragma unroll
    for (int i = 0; i < 4; ++i) table[i] = __shfl_sync(~0u, own, i, 4);
  }

  template <typename Put>
  __device__ __forceinline__ void upconvert(const uint8_t* from, Put put) const {
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) {
      const uint32_t nibbles = reinterpret_cast<const uint16_t*>(from)[4 * i + threadIdx.x % 4];
      const uint32_t positive = pick(table[0], table[1], nibbles & 0x7777);
      const uint32_t negative = pick(table[2], table[3], nibbles & 0x7777);
      put(i, pick(positive, negative, (nibbles >> 1 & 0x4444) | 0x3210));
    }
  }

  // `__byte_perm` would spend an instruction on clearing the selector's top bits.
  __device__ __forceinline__ static uint32_t pick(uint32_t low, uint32_t high, uint32_t selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
  }
};

// Upconverts one stage, in two halves. A thread has two channels of the warpgroup's strip, 8 apart.
// With `kOneGroup`, their scales hold for the whole stage.
template <Tile kTile, typename Scale, bool kOneGroup>
class Upconverter {
  using Row = std::conditional_t<kTile.policies.operands.x == Element::kBf16, ToBf16<Scale>, ToFp8>;
  static constexpr int kRowBytes = kTile.w_row_bytes(),
                       kReads = kTile.depth() / kUpconvertedDepth / 2;
  static_assert(kTile.strips() == 1);

 public:
  static constexpr int kMmas = kReads * Row::kRegisters / 2;

  __device__ __forceinline__ Upconverter(const GemmArguments& a, const Pipeline<kTile>& pipeline,
                                         int strip)
      : a_(a), pipeline_(pipeline), channel_(strip * kMmaChannels + Sums<kTile>::channel()) {}

  __device__ __forceinline__ void upconvert(int half, uint32_t (&to)[kMmas][4]) {
    const unsigned swizzle = channel_ * kRowBytes / kSlabBytes % (kRowBytes / kVectorBytes);
#pragma unroll
    for (int read = 0; read < kReads; ++read) {
      const unsigned column = (half * kReads + read) * kUpconvertedDepth;
      const uint8_t* from =
          pipeline_.w() + channel_ * kRowBytes + (column / 2 ^ swizzle * kVectorBytes);
      const Scale* scales = reinterpret_cast<const Scale*>(pipeline_.scales()) + channel_ +
                            (kOneGroup ? 0 : (column >> a_.group_shift) * kTile.channels);
      const Scale* zeros =
          scales + (kOneGroup ? kTile.channels : a_.scale_bytes / 2 / sizeof(Scale));
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (column == 0 || !kOneGroup) rows_[h].set(scales[8 * h], zeros[8 * h]);
        rows_[h].upconvert(from + 8 * h * kRowBytes, [&](int i, uint32_t bits) {
          to[(read * Row::kRegisters + i) / 2][i % 2 * 2 + h] = bits;
        });
      }
    }
  }

 private:
  const GemmArguments& a_;
  const Pipeline<kTile>& pipeline_;
  const unsigned channel_;
  Row rows_[2];
};

}  // namespace oprack
