// CuTe's wgmma instructions, on plain arrays of registers.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/container/tuple.hpp>
#include <utility>

#include "gemm/tile.h"

namespace oprack {

// A thread's share of 64 channels by all tokens. `values[4 * j + 2 * h + i]` is for channel
// `16 * warp + lane / 4 + 8 * h` and token `8 * j + 2 * (lane % 4) + i`.
template <int kTokens, bool kIntegers>
struct Fragment {
  using Value = std::conditional_t<kIntegers, uint32_t, float>;
  static constexpr int kCount = kTokens / 2;
  Value values[kCount] = {};

  // The thread's first channel, of those 64.
  __device__ __forceinline__ static unsigned channel() {
    return threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4;
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kIntegers) {
      return static_cast<int32_t>(values[i]);
    } else {
      return values[i];
    }
  }

  // Keeps the compiler from moving uses of the sums across a wait for the tensor cores.
  template <int kUsed = kCount>
  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < kUsed; ++i) cute::warpgroup_fence_operand(values[i]);
  }
};

// What the tensor cores add up, and what the epilogue gets. They differ only if promoted.
template <Tile kTile>
using Products = Fragment<kTile.tokens, kTile.policies.operands.x == Element::kInt8>;
template <Tile kTile>
using Sums =
    std::conditional_t<kTile.policies.promotes(), Fragment<kTile.tokens, false>, Products<kTile>>;

// Rows of 128 swizzled bytes in shared memory, in a slab that starts on a 1024-byte boundary.
struct Slab {
  uint32_t low;

  __device__ __forceinline__ explicit Slab(const void* start)
      : low(cute::cast_smem_ptr_to_uint(start) >> 4 & 0x3fff) {}

  // The 32 bytes of each row that one instruction takes, `bytes` on from the start.
  __device__ __forceinline__ uint64_t at(int bytes) const {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.stride_byte_offset_ = 8 * kSlabBytes >> 4;
    descriptor.bitfield.layout_type_ = uint8_t(cute::SM90::GMMA::LayoutType::B128);
    return descriptor.desc_ | (low + (bytes >> 4));
  }
};

inline constexpr int kMmaBytes = 32;

// With `kTransposed`, each row of w in shared memory is one column of 64 channels.
template <Element kX, int kTokens, bool kTransposed = false>
struct Wgmma {
  using Input = std::conditional_t<
      kX == Element::kInt8, int8_t,
      std::conditional_t<kX == Element::kBf16, cute::bfloat16_t, cute::float_e4m3_t>>;
  using Sum = std::conditional_t<kX == Element::kInt8, int32_t, float>;
  using Shape = cute::tuple<cute::_64, cute::Int<kTokens>, cute::_32>;
  using Major = cute::SM90::GMMA::Major;
  using Each = std::make_integer_sequence<int, kTokens / 2>;

  // sums = w @ x^T, added to the old sums if `add`. They may be those of a larger tile.
  template <typename Registers>
  __device__ __forceinline__ static void issue(uint64_t w, uint64_t x, Registers& sums, bool add) {
    using Op = decltype(cute::SM90::GMMA::ss_op_selector<Input, Input, Sum, Shape,
                                                         kTransposed ? Major::MN : Major::K>());
    spread<Op>(Each{}, sums, add, w, x);
  }

  __device__ __forceinline__ static void issue(const uint32_t (&w)[4], uint64_t x,
                                               Fragment<kTokens, kX == Element::kInt8>& sums,
                                               bool add) {
    using Op = decltype(cute::SM90::GMMA::rs_op_selector<Input, Input, Sum, Shape>());
    spread<Op>(Each{}, sums, add, w[0], w[1], w[2], w[3], x);
  }

 private:
  template <typename Op, int... kIndex, typename Registers, typename... Operands>
  __device__ __forceinline__ static void spread(std::integer_sequence<int, kIndex...>,
                                                Registers& sums, bool add,
                                                const Operands&... operands) {
    Op::fma(operands..., sums.values[kIndex]..., cute::SM90::GMMA::ScaleOut(add));
  }
};

}  // namespace oprack
