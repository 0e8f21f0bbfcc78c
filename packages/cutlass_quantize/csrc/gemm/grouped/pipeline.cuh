// The grouped kernel's shared memory: a ring of stages between the loading warpgroup and the two
// that multiply, and the buffers through which their results leave.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include "gemm/async_copy.cuh"
#include "gemm/cluster.cuh"
#include "gemm/grouped/grouped.h"
#include "gemm/tile.h"

namespace oprack::grouped {

inline constexpr int kStages = 4, kConsumers = 2 * kWarpgroup;
inline constexpr int kRound = 16;  // A tile has a multiple of so many tokens, which leave together.

struct Arguments {
  CUtensorMap w;
  Gemm problem;
  int steps;        // Along k.
  unsigned across;  // Tiles of channels.
};

struct alignas(16) Work {
  int group;  // Below zero if there is no more work.
  int channel, token, tokens;
};

template <GemmPolicies kPolicies>
struct Memory {
  // Registers limit the tokens that are promoted, and shared memory the others.
  static constexpr int kTokens = kPolicies == kBf16 ? 160 : kPolicies == kFp8 ? 144 : 128;
  static constexpr int kScales = kPolicies == kBf16 ? 4 : kTokens;

  struct Stage {
    uint8_t w[kChannels][kSlabBytes], x[kTokens][kSlabBytes];
  };
  // Those of the tokens, in the order of `slot_of`; and with blocks, those of each 64 channels.
  struct alignas(16) Scales {
    float of_tokens[kScales], of_strips[4];
  };

  Stage stages[kStages];
  uint4 results[2][kRound][kChannels / 8];
  Scales scales[kStages], tile_scales;
  Work works[kStages];  // The first stage of each tile says which tile that is.
  uint64_t full[kStages], empty[kStages];

  __device__ __forceinline__ static Memory& get() {
    return *reinterpret_cast<Memory*>(shared_memory());
  }
};

// A lane's four tokens of a round lie side by side.
__device__ __forceinline__ int slot_of(int token) {
  return token / kRound * kRound + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// Each thread has its own, and steps it along.
struct Position {
  unsigned count = 0;

  __device__ __forceinline__ unsigned stage() const { return count % kStages; }
  __device__ __forceinline__ unsigned phase() const { return count / kStages % 2; }
};

// The first channel of a tile's half, and how many the matrix has from there to its end.
struct Half {
  int first, count;

  __device__ __forceinline__ Half(const Gemm& p, int channel, int half) {
    const int own = p.gated() ? channel : channel + half * kHalf;
    first = p.gated() ? own + half * p.activated_width() : own;
    count = p.activated_width() - own;
  }
  // The row `i` further on, or else the last.
  __device__ __forceinline__ int row(int i) const { return first + min(i, count - 1); }
};

}  // namespace oprack::grouped
