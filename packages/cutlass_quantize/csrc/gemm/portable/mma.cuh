// mma.sync for 32 channels by 8 tokens, and the registers that it takes.
#pragma once

#include "gemm/async_copy.cuh"
#include "gemm/policies.h"

namespace oprack::portable {

#if __CUDA_ARCH__ >= 890
inline constexpr bool kNativeFp8 = true;
#else
inline constexpr bool kNativeFp8 = false;
#endif

// What the tensor cores multiply.
enum class Input { kBf16, kFp16, kE4M3, kInt8 };

// A lane's share of 64 bytes of one row: a word of each 16.
struct Words {
  uint32_t at[4];
};

// Each 8 lanes give the addresses of one word's 8 rows, and each quad gets its own row.
__device__ __forceinline__ Words load_matrices(const uint8_t* row) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(shared_address(row))
               : "memory");
  return words;
}

// A lane's sums of an octet: `values[2 * channel + token]`, for its four channels and two tokens.
template <typename Value>
struct Octet {
  Value values[8] = {};
};

#define OPRACK_MMA(shape_and_types, sum)                                                \
  asm("mma.sync.aligned." shape_and_types                                               \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
      : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                                      \
      : "r"(w[2 * pair].at[i]), "r"(w[2 * pair + 1].at[i]), "r"(w[2 * pair].at[i + 1]), \
        "r"(w[2 * pair + 1].at[i + 1]), "r"(x.at[i]), "r"(x.at[i + 1]))

// A sum does not depend on which column is which, as long as `w` and `x` agree.
template <Input kInput, typename Value>
__device__ __forceinline__ void mma(Octet<Value>& sums, const Words (&w)[4], const Words& x) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      Value* c = sums.values + 4 * pair;
      if constexpr (kInput == Input::kBf16) {
        OPRACK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
      } else if constexpr (kInput == Input::kFp16) {
        OPRACK_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
      } else if constexpr (kInput == Input::kE4M3) {
        OPRACK_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
      } else {
        OPRACK_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
      }
    }
  }
}

#undef OPRACK_MMA

}  // namespace oprack::portable
