// Reads a warp's operands from a stage, a chunk of columns at a time. There is a class for weights
// that have the tokens' type, and one for INT4. Each has
//   kChunks, kInput, weights(chunk), tokens(octet, chunk) and multiply(sums, weights, tokens).
#pragma once

#include <cuda_fp16.h>

#include "gemm/portable/arguments.cuh"
#include "gemm/portable/mma.cuh"
#include "gemm/upconvert.cuh"
#include "oprack/codecs/fp8.h"
#include "oprack/floats.h"
#include "oprack/vector.cuh"

namespace oprack::portable {

template <Tile kTile>
class PlainOperands {
  static constexpr Element kElement = kTile.policies.operands.x;

 public:
  static constexpr int kChunkBytes = 64, kChunks = kTile.x_row_bytes() / kChunkBytes;
  static constexpr Input kInput = kElement == Element::kBf16     ? Input::kBf16
                                  : kElement == Element::kInt8   ? Input::kInt8
                                  : kNativeFp8 && !kTile.general ? Input::kE4M3
                                                                 : Input::kFp16;
  static constexpr int kParts = kInput == Input::kFp16 ? 2 : 1;

  struct Weights {
    Words parts[kParts][4];
  };
  struct Tokens {
    Words parts[kParts];
  };

  // A general tile multiplies only the step's bytes from `begin` to `end`.
  __device__ __forceinline__ PlainOperands(const Arguments& a, const Place<kTile>& place,
                                           const uint8_t* stage, int /*step*/, int begin, int end)
      : p_(a.problem), place_(place), stage_(stage), begin_(begin), end_(end) {}

  // What the sums must be multiplied by.
  __device__ __forceinline__ static float factor(const Gemm& p) {
    if (kInput != Input::kFp16) return 1;
    return (p.x_is_e5m2 ? 1 : kE4M3Upconverted) * (p.w_is_e5m2 ? 1 : kE4M3Upconverted);
  }

  __device__ __forceinline__ Weights weights(int chunk) const {
    Weights w;
    // One read has two channels by 32 bytes, as one instruction takes them.
    Words raw[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = i / 2 * 2, word = i % 2 * 2;
      const int row = lane() % 8 * 4 + pair + lane() / 8 % 2;
      const int byte = chunk * kChunkBytes + (word + lane() / 16) * kVectorBytes;
      const Words read = load_matrices(stage_ + w_offset<kTile>(place_.warp(), row, byte));
#pragma unroll
      for (int j = 0; j < 4; ++j) raw[pair + j % 2].at[word + j / 2] = read.at[j];
    }
#pragma unroll
    for (int i = 0; i < 4 * kParts; ++i) {
      w.parts[i / 4][i % 4] = prepared(raw[i % 4], chunk, i / 4, p_.w_is_e5m2);
    }
    return w;
  }

  __device__ __forceinline__ Tokens tokens(int octet, int chunk) const {
    const int byte = chunk * kChunkBytes + lane() / 8 * kVectorBytes;
    const Words raw = load_matrices(
        stage_ + x_offset<kTile>(place_.warp_along, octet * kOctet + lane() % 8, byte));
    Tokens x;
#pragma unroll
    for (int i = 0; i < kParts; ++i) x.parts[i] = prepared(raw, chunk, i, p_.x_is_e5m2);
    return x;
  }

  template <typename Value>
  __device__ __forceinline__ static void multiply(Octet<Value>& sums, const Weights& w,
                                                  const Tokens& x) {
#pragma unroll
    for (int i = 0; i < kParts; ++i) mma<kInput>(sums, w.parts[i], x.parts[i]);
  }

 private:
  __device__ __forceinline__ Words prepared(Words words, int chunk, int part, bool e5m2) const {
    if constexpr (kInput == Input::kFp16) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kTile.general) {
          const int first = chunk * kChunkBytes + i * kVectorBytes + in_quad() * 4;
          const auto from = [&](int byte) { return __funnelshift_lc(0, ~0u, 8 * max(byte, 0)); };
          words.at[i] &= from(begin_ - first) & ~from(end_ - first);
        }
        words.at[i] = upconvert_fp8(words.at[i], part, kTile.general && e5m2);
      }
    }
    return words;
  }

  const Gemm& p_;
  const Place<kTile>& place_;
  const uint8_t* const stage_;
  const int begin_, end_;
};

// A lane has one word of each 16 bytes of weights, and so 8 adjacent columns of each 32.
template <Tile kTile>
class Int4Operands {
  static constexpr bool kFp8Tokens = kTile.policies.operands.x == Element::kFp8;
  // One mask takes a word's nibbles i and i + 4. With few tokens it is cheaper to pair their
  // columns likewise than to bring adjacent nibbles together.
  static constexpr bool kPairsTokens = kTile.tokens == kOctet;

 public:
  static constexpr int kChunkColumns = 32, kChunks = kTile.depth() / kChunkColumns;
  static constexpr Input kInput = kFp8Tokens ? Input::kFp16 : Input::kBf16;

  struct Weights {
    Words channels[4];
  };
  using Tokens = Words;

  __device__ __forceinline__ Int4Operands(const Arguments& a, const Place<kTile>& place,
                                          const uint8_t* stage, int step, int, int)
      : a_(a), place_(place), stage_(stage), step_(step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = lane() % 8 * 4 + i;
      packed_[i] =
          load_matrices(stage + w_offset<kTile>(place.warp(), row, lane() / 8 * kVectorBytes));
    }
  }

  __device__ __forceinline__ static float factor(const Gemm&) {
    return kFp8Tokens ? kE4M3Upconverted : 1;
  }

  __device__ __forceinline__ Weights weights(int chunk) const {
    Weights w;
    if constexpr (kTile.general) {
      with_any_groups(chunk, w);
    } else {
      using Four = Vector<BFloat16, 4>;
      const BFloat16* from = reinterpret_cast<const BFloat16*>(stage_ + kTile.scales_at()) +
                             (place_.warp() * kChunks + chunk) * 2 * kWarpChannels + 4 * quad();
      const Four scales = Four::load(from), zeros = Four::load(from + kWarpChannels);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const BFloat16 scale = scales[i / 4], zero = zeros[i / 4];
        const uint32_t word = packed_[i / 4].at[chunk];
        const __nv_bfloat162 q =
            kPairsTokens ? nibbles_to_bf16(word >> i % 4 * 4) : codes(word, i % 4);
        const __nv_bfloat162 pair = __hfma2(q, {scale, scale}, {zero, zero});
        w.channels[i / 4].at[i % 4] = reinterpret_cast<const uint32_t&>(pair);
      }
    }
    return w;
  }

  __device__ __forceinline__ Tokens tokens(int octet, int chunk) const {
    constexpr int kBytes = kFp8Tokens ? 8 : 16;
    const auto raw = Vector<uint32_t, kBytes / 4>::load(reinterpret_cast<const uint32_t*>(
        stage_ + x_offset<kTile>(place_.warp_along, octet * kOctet + quad(),
                                 (4 * chunk + in_quad()) * kBytes)));
    Tokens x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x.at[i] = kFp8Tokens ? upconvert_fp8(raw[i / 2], i % 2, false) : raw[i];
      if (kPairsTokens) x.at[i] = __byte_perm(raw[i / 2], raw[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
    }
    return x;
  }

  __device__ __forceinline__ static void multiply(Octet<float>& sums, const Weights& w,
                                                  const Tokens& x) {
    mma<kInput>(sums, w.channels, x);
  }

 private:
  // Those of the word's byte i.
  __device__ __forceinline__ static __nv_bfloat162 codes(uint32_t word, int i) {
    return nibbles_to_bf16(__byte_perm(word, word >> 4, 0x0400 + 0x0101 * i));
  }

  // Adding a large power of two rounds to the three bits that e4m3 has after its first.
  __device__ __forceinline__ static float rounded_to_e4m3(float x) {
    const float most = fp8_max(DType::kE4M3), held = x > most ? most : x < -most ? -most : x;
    const float binade = fmaxf(__uint_as_float(__float_as_uint(held) & 0x7f800000), 0x1p-6f);
    const float rounder = binade * 0x1.8p20f;
    return __fadd_rn(held, rounder) - rounder;
  }

  // Scales come from global memory, and may change at any column.
  __device__ __forceinline__ void with_any_groups(int chunk, Weights& w) const {
    const Gemm& p = a_.problem;
    const Int4Groups& g = p.int4;
    const int first = step_ * kTile.depth() + chunk * kChunkColumns + in_quad() * 8;
    const auto [first_group, skipped] = a_.group_size.divide(first);
    const Channels its = place_.channels_from(p, place_.warp_row() + 4 * quad());
    float values[4][8], scales[4], zeros[4];
    int group = first_group, end = -int(skipped);
#pragma unroll
    for (int column = 0; column < 8; ++column) {
      if (column >= end) {
        const int64_t row = int64_t{place_.group} * g.count + min(group++, g.count - 1);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int channel = its.first + (i < its.count ? i : 0);
          const auto read = [&](const Matrix& from) -> float {
            if (g.dtype == DType::kFloat32) return from.row<float>(row)[channel];
            return from.row<BFloat16>(row)[channel];
          };
          scales[i] = read(g.scales), zeros[i] = read(g.zeros);
        }
        end += g.size;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const __nv_bfloat162 pair = codes(packed_[i].at[chunk], column / 2);
        values[i][column] = fmaf(column % 2 ? pair.y : pair.x, scales[i], zeros[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float* row = values[i / 4];
      uint32_t& to = w.channels[i / 4].at[i % 4];
      if constexpr (kFp8Tokens) {
        const int column = i % 4 / 2 * 4 + i % 2;
        reinterpret_cast<__half2&>(to) =
            __floats2half2_rn(rounded_to_e4m3(row[column]), rounded_to_e4m3(row[column + 2]));
      } else {
        reinterpret_cast<__nv_bfloat162&>(to) =
            __floats2bfloat162_rn(row[i % 4 * 2], row[i % 4 * 2 + 1]);
      }
    }
  }

  const Arguments& a_;
  const Place<kTile>& place_;
  const uint8_t* const stage_;
  const int step_;
  Words packed_[4];
};

template <Tile kTile>
using OperandsOf =
    std::conditional_t<kTile.policies.upconverts(), Int4Operands<kTile>, PlainOperands<kTile>>;

}  // namespace oprack::portable
