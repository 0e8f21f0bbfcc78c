// Turns codes into 16-bit floats, two at a time.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

namespace oprack {

// The signed nibbles at bits 0 and 16. Conversions from integers are slow. Instead, q + 8 goes into
// the low bits of 128, whose last place is worth 1, and 136 is subtracted.
__device__ __forceinline__ __nv_bfloat162 nibbles_to_bf16(uint32_t bits) {
  const uint32_t offsets = 0x43084308;
  asm("lop3.b32 %0, %0, 0x000f000f, %1, 0x6a;" : "+r"(bits) : "r"(offsets));  // (a & b) ^ c
  return __hsub2(reinterpret_cast<const __nv_bfloat162&>(bits),
                 reinterpret_cast<const __nv_bfloat162&>(offsets));
}

// fp16 holds both kinds of FP8 exactly: e5m2 as it is, and e4m3 as a 256th of its value.
inline constexpr float kE4M3Upconverted = 256;

// Gives a word's bytes 0 and 2 as a pair of fp16, or else its bytes 1 and 3.
__device__ __forceinline__ uint32_t upconvert_fp8(uint32_t word, int odd, bool e5m2) {
  const uint32_t high = odd ? word : word << 8;
  if (e5m2) return high & 0xff00ff00;
  // Only NaN carries into bit 7, which becomes the top bit of the exponent.
  const uint32_t magnitudes = word & 0x7f7f7f7f;
  const uint32_t wide = magnitudes | (magnitudes + 0x01010101 & 0x80808080);
  return ((odd ? wide >> 1 : wide << 7) & 0x7f807f80) | (high & 0x80008000);
}

}  // namespace oprack
