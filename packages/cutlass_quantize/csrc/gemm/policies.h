// The three choices that make a kind of GEMM. A kernel is put together from them.
#pragma once

#include "oprack/basics.h"

namespace oprack {

enum class Element : uint8_t { kFp8, kInt8, kBf16, kInt4 };

constexpr int bits_of(Element element) {
  return element == Element::kBf16 ? 16 : element == Element::kInt4 ? 4 : 8;
}

// Weights have the type of x, or else are INT4 with group scales, and are upconverted to that type
// in registers.
struct Operands {
  Element x, w;

  constexpr bool operator==(const Operands&) const = default;
};

enum class Scaling : uint8_t {
  kRows,    // By token and by channel, once the sum is complete.
  kBlocks,  // By the two blocks that each stage's products come from.
};

enum class Accumulation : uint8_t {
  kTensorCores,  // Sums stay in the tensor cores' accumulator, which has fewer bits for FP8.
  kPromoted,     // Each stage's products are added to fp32 registers.
};

struct alignas(4) GemmPolicies {
  Operands operands;
  Scaling scaling = Scaling::kRows;
  Accumulation accumulation = Accumulation::kTensorCores;

  constexpr bool operator==(const GemmPolicies&) const = default;

  constexpr bool upconverts() const { return operands.w == Element::kInt4; }
  constexpr bool scales_blocks() const { return scaling == Scaling::kBlocks; }
  constexpr bool promotes() const { return accumulation == Accumulation::kPromoted; }

  // Block scales are applied as products are promoted. INT4 weights bring scales of their own along
  // k, and stand for floats.
  constexpr bool valid() const {
    if (scales_blocks() && (!promotes() || upconverts())) return false;
    if (!upconverts()) return operands.x == operands.w;
    return operands.x == Element::kFp8 || operands.x == Element::kBf16;
  }
};

// The combinations that the ops use.
inline constexpr Operands kFp8Operands{Element::kFp8, Element::kFp8};
inline constexpr GemmPolicies kFp8{kFp8Operands};
inline constexpr GemmPolicies kFp8Precise{kFp8Operands, Scaling::kRows, Accumulation::kPromoted};
inline constexpr GemmPolicies kFp8Blocks{kFp8Operands, Scaling::kBlocks, Accumulation::kPromoted};
inline constexpr GemmPolicies kInt8{{Element::kInt8, Element::kInt8}};
inline constexpr GemmPolicies kLongInt8{kInt8.operands, Scaling::kRows, Accumulation::kPromoted};
inline constexpr GemmPolicies kBf16{{Element::kBf16, Element::kBf16}};
inline constexpr GemmPolicies kBf16Int4{{Element::kBf16, Element::kInt4}};
inline constexpr GemmPolicies kFp8Int4{{Element::kFp8, Element::kInt4}};

}  // namespace oprack
