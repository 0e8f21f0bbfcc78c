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

}  // namespace oprack
