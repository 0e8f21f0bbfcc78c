// The part of the output that one block of the portable kernel computes, and its shared memory.
#pragma once

#include <array>

#include "gemm/policies.h"

namespace oprack::portable {

inline constexpr int kWarps = 4, kThreads = kWarps * kWarp;
inline constexpr int kWarpChannels = 32;
inline constexpr int kOctet = 8;                    // The tokens of one instruction.
inline constexpr int kLeastSharedBytes = 99 << 10;  // That a block can have, on any GPU.

// A warp has 32 channels by all tokens. In a stage, the warps that have the same channels take
// adjacent steps along k.
struct Tile {
  GemmPolicies policies;
  int channels, tokens;
  // It takes what is rare, more slowly: e5m2, unaligned rows, and any blocks or groups of scales.
  bool general = false;

  constexpr bool operator==(const Tile&) const = default;

  constexpr int warps_across() const { return channels / kWarpChannels; }
  constexpr int warps_along() const { return kWarps / warps_across(); }
  constexpr int depth() const { return policies.operands.w == Element::kBf16 ? 64 : 128; }
  constexpr int x_row_bytes() const { return depth() * bits_of(policies.operands.x) / 8; }
  constexpr int w_row_bytes() const { return depth() * bits_of(policies.operands.w) / 8; }

  // A stage has each warp's weights, each step's tokens, and then their scales in the same order.
  constexpr int x_at() const { return kWarps * kWarpChannels * w_row_bytes(); }
  constexpr int scales_at() const { return x_at() + warps_along() * tokens * x_row_bytes(); }
  constexpr bool stages_blocks() const { return policies.scales_blocks() && !general; }
  constexpr bool stages_groups() const { return policies.upconverts() && !general; }
  constexpr int stage_bytes() const {
    const int blocks = (kThreads + warps_along() * tokens) * 4, groups = 4 * kThreads * 4;
    return round_up(scales_at() + stages_blocks() * blocks + stages_groups() * groups, 128);
  }
  constexpr int stages() const { return std::min(kLeastSharedBytes / stage_bytes(), 4); }

  // In the end, the same memory has each warp's sums, and then the scales and the bias.
  constexpr int sums_pitch() const { return channels + 4; }
  constexpr int sums_bytes() const { return warps_along() * tokens * sums_pitch() * 4; }
  constexpr int epilogue_bytes() const { return sums_bytes() + (2 * channels + tokens) * 4; }
  constexpr int shared_bytes() const {
    return std::max(stages() * stage_bytes(), epilogue_bytes());
  }

  // The blocks for which an SM has registers.
  constexpr int most_resident() const { return general || tokens > 32 ? 2 : tokens > 16 ? 3 : 4; }

  // Promoting does no harm where it is not asked for.
  constexpr bool serves(GemmPolicies wanted, bool rare) const {
    return general == rare && policies.operands == wanted.operands &&
           policies.promotes() >= wanted.promotes();
  }
};

// The tiles that the build compiles a kernel for, as policies, channels and tokens.
// clang-format off
inline constexpr Tile kTiles[] = {
    {kBf16, 32, 8}, {kBf16, 64, 8}, {kBf16, 32, 16}, {kBf16, 64, 16}, {kBf16, 128, 16},
    {kBf16, 64, 32}, {kBf16, 128, 64}, {kBf16, 128, 128},

    {kFp8Blocks, 32, 8}, {kFp8Blocks, 64, 8}, {kFp8Blocks, 32, 16}, {kFp8Blocks, 64, 16},
    {kFp8Blocks, 128, 16}, {kFp8Blocks, 64, 32}, {kFp8Blocks, 128, 64},
    {kFp8, 128, 64}, {kFp8, 128, 128},

    {kInt8, 32, 16}, {kInt8, 64, 16}, {kInt8, 64, 32}, {kInt8, 128, 64}, {kInt8, 128, 128},

    {kBf16Int4, 32, 8}, {kBf16Int4, 64, 8}, {kBf16Int4, 128, 8},
    {kBf16Int4, 32, 16}, {kBf16Int4, 64, 16}, {kBf16Int4, 128, 16},
    {kBf16Int4, 64, 32}, {kBf16Int4, 128, 32}, {kBf16Int4, 128, 64},

    {kBf16, 64, 32, true}, {kLongInt8, 64, 32, true},
    {kFp8Blocks, 32, 16, true}, {kFp8Blocks, 128, 64, true},
    {kBf16Int4, 32, 16, true}, {kBf16Int4, 128, 64, true},
    {kFp8Int4, 32, 16, true}, {kFp8Int4, 128, 64, true},
};
// clang-format on

inline constexpr int kTileCount = std::size(kTiles);

struct Plan {
  Tile tile;
  int split = 1;  // The blocks of a cluster, which each sum a part of k.
  int64_t blocks = 0;
  int shared_bytes = 0;
  bool leaves_room = false;  // Whether the next kernel's blocks may start at once.
  int prefetched = 0;        // Stages of weights to ask of L2 while the previous kernel ends.
};

}  // namespace oprack::portable
