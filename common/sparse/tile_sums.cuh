// The parts of a single-pass scan whose order of additions is fixed. CUB's decoupled look-back
// stops at whichever prefix happens to be ready, so its float results vary between runs; it also
// cannot see overflow, and always takes two launches. Here each tile publishes its total, and adds
// up those of all earlier tiles of its group, one per thread, plus one carry into the group.
#pragma once

#include <cstring>

#include "oprack/launch.cuh"
#include "sparse/plans.h"

namespace oprack {

inline constexpr int kBlockWarps = kBlockThreads / kWarp;

// 96 bits of a sum, and the tag of the launch that posted it, moved in one 16-byte access.
struct alignas(16) Mailbox {
  uint64_t low;
  uint64_t high_and_tag;

  template <typename Sum>
  __device__ void post(Sum sum, uint32_t tag) {
    uint64_t words[2] = {};
    std::memcpy(words, &sum, sizeof(Sum));
    asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" ::"l"(this), "l"(words[0]),
                 "l"(words[1] << 32 | tag)
                 : "memory");
  }

  // Blocks start in order, so the sender is running or done.
  template <typename Sum>
  __device__ Sum await(uint32_t tag) const {
    int64_t words[2];
    do {
      asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                   : "=l"(words[0]), "=l"(words[1])
                   : "l"(this)
                   : "memory");
    } while (static_cast<uint32_t>(words[1]) != tag);
    words[1] >>= 32;
    Sum sum;
    std::memcpy(&sum, words, sizeof(Sum));
    return sum;
  }
};

// Mailboxes for one launch, none of which holds `tag` yet.
struct Mailboxes {
  Mailbox* boxes = nullptr;
  uint32_t tag = 0;
  bool after_zero = false;  // The previous kernel is `zero`, so inputs may be read before entering.
};

Mailboxes take_mailboxes(const Gpu& gpu, int64_t count);

OPRACK_HOST_DEVICE int64_t mailboxes_for(int64_t tiles) {
  return tiles > 1 ? tiles + tiles / kBlockThreads : 0;
}

// Applies a shuffle to a value of up to 128 bits.
template <typename Sum, typename Shuffle>
__device__ __forceinline__ Sum shuffle_wide(Sum value, Shuffle shuffle) {
  if constexpr (sizeof(Sum) == 16) {
    const uint64_t low = shuffle(static_cast<int64_t>(value));
    return Sum{shuffle(static_cast<int64_t>(value >> 64))} << 64 | low;
  } else {
    return shuffle(value);
  }
}

// These work within aligned groups of `lanes`, a power of two. The whole warp must call them.
template <typename Sum>
__device__ __forceinline__ Sum shuffle_up(Sum value, int step, int lanes = kWarp) {
  return shuffle_wide(value, [=](auto part) { return __shfl_up_sync(~0u, part, step, lanes); });
}

template <typename Sum>
__device__ __forceinline__ Sum from_last_lane(Sum value, int lanes = kWarp) {
  return shuffle_wide(value, [=](auto part) { return __shfl_sync(~0u, part, lanes - 1, lanes); });
}

template <typename Sum>
__device__ __forceinline__ Sum scan_lanes(Sum value, int lanes = kWarp) {  // Inclusive.
  const int lane = threadIdx.x & (lanes - 1);
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    if (step >= lanes) break;
    const Sum earlier = shuffle_up(value, step, lanes);
    if (lane >= step) value += earlier;
  }
  return value;
}

template <typename Sum>
struct BlockSums {
  Sum before_thread, total;
};

// Not cub::BlockScan, which passes 128-bit sums through local memory at every shuffle.
template <typename Sum>
__device__ __forceinline__ BlockSums<Sum> scan_block(Sum value, Sum (&warp_sums)[kBlockWarps]) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  value = scan_lanes(value);
  if (lane == kWarp - 1) warp_sums[warp] = value;
  value = shuffle_up(value, 1);
  __syncthreads();
  BlockSums<Sum> sums{lane > 0 ? value : 0, 0};
#pragma unroll
  for (int w = 0; w < kBlockWarps; ++w) {
    if (w == warp) sums.before_thread += sums.total;
    sums.total += warp_sums[w];
  }
  return sums;
}

// The sum of all tiles before `tile`, for every thread of the block. `totals` has
// `mailboxes_for(tiles)` entries.
template <typename Sum>
__device__ Sum sum_before_tile(Mailbox* totals, uint32_t tag, int64_t tiles, int64_t tile,
                               Sum tile_total) {
  __shared__ Sum warp_sums[kBlockWarps];
  Mailbox* carries = totals + tiles;
  const int64_t group = tile / kBlockThreads;
  const int place = tile % kBlockThreads;
  if (threadIdx.x == 0) totals[tile].post(tile_total, tag);
  Sum part = 0;
  if (threadIdx.x < place + (group > 0)) {
    part = (threadIdx.x < place ? totals[tile - place + threadIdx.x] : carries[group - 1])
               .template await<Sum>(tag);
  }
  const Sum before = scan_block(part, warp_sums).total;
  if (threadIdx.x == 0 && place == kBlockThreads - 1) carries[group].post(before + tile_total, tag);
  return before;
}

}  // namespace oprack
