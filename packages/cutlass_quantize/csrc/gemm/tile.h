// The part of the output that one block computes at a time, and the shared memory that it takes.
#pragma once

#include "gemm/policies.h"

namespace oprack {

inline constexpr int kWarpgroup = 128;
inline constexpr int kWarpsOfGroup = kWarpgroup / kWarp;
inline constexpr int kMmaChannels = 64;  // wgmma's fixed side.
inline constexpr int kSlabBytes = 128;   // The widest row that TMA swizzles.
inline constexpr int kMaxStages = 16;

struct Tile {
  GemmPolicies policies;
  int channels, tokens;

  constexpr bool operator==(const Tile&) const = default;

  // Each consumer warpgroup has `strips` of 64 channels, by all tokens.
  constexpr int warpgroups() const { return channels > kMmaChannels ? 2 : 1; }
  constexpr int strips() const { return channels / kMmaChannels / warpgroups(); }

  // Block scales that differ by token cost shared-memory bandwidth on the side of the tokens, and
  // none on that of the channels. So these tiles swap A and B: they are given x in the place
  // of w, and w in that of x.
  constexpr bool swaps_ab() const { return policies.scales_blocks() && tokens >= 64; }

  // Two light blocks fit an SM. In a heavy one, the loading warpgroup gives up its registers.
  constexpr int sum_registers() const { return (strips() + policies.promotes()) * tokens / 2; }
  constexpr bool light() const {
    return (sum_registers() + 16 * policies.upconverts()) * warpgroups() <= 64;
  }
  constexpr bool heavy() const { return warpgroups() == 2 && sum_registers() > 64; }
  constexpr int threads() const {
    return warpgroups() * kWarpgroup + (heavy() ? kWarpgroup : kWarp);
  }

  // A pipeline stage holds `depth` columns: slabs of x, then w.
  constexpr int depth() const {
    const auto [x, w] = policies.operands;
    return w == Element::kBf16 || (x == Element::kBf16 && tokens > 128) ? 64 : 128;
  }
  constexpr int x_row_bytes() const { return depth() * bits_of(policies.operands.x) / 8; }
  constexpr int w_row_bytes() const { return depth() * bits_of(policies.operands.w) / 8; }
  constexpr int x_bytes() const { return tokens * x_row_bytes(); }
  constexpr int stage_bytes() const { return x_bytes() + channels * w_row_bytes(); }

  // Results leave in subtiles of 64 channels, through up to four buffers for each warpgroup. Beside
  // block scales, the fourth would cost a stage.
  constexpr int subtile_tokens() const { return tokens < 32 ? tokens : 32; }
  constexpr int subtile_bytes() const { return subtile_tokens() * kMmaChannels * 2; }
  constexpr int subtile_buffers() const {
    return std::min(strips() * tokens / subtile_tokens(), policies.scales_blocks() ? 3 : 4);
  }

  // Shared memory holds those buffers, the token scales, the barriers, a `Work` for each stage, the
  // stages, and then each stage's block or group scales.
  constexpr int token_scales_at() const {
    return warpgroups() * subtile_buffers() * subtile_bytes();
  }
  constexpr int barriers_at() const { return token_scales_at() + warpgroups() * tokens * 4; }
  constexpr int works_at() const { return barriers_at() + 2 * kMaxStages * 8; }
  constexpr int stages_at() const { return round_up(works_at() + kMaxStages * 16, 1024); }

  // A stage has a block scale for each row of x, and then one for each 64 rows of w. The loading
  // lanes copy them; but a heavy tile has their products, from a spare warp for each warpgroup.
  constexpr bool has_factors() const { return swaps_ab() && heavy(); }
  constexpr bool copies_scales() const { return policies.scales_blocks() && !has_factors(); }
  constexpr int scale_arrivals() const {
    return has_factors() ? warpgroups() : copies_scales() * kWarp;
  }
  constexpr int x_block_scales() const { return swaps_ab() ? channels : tokens; }
  constexpr int w_block_scales() const { return (swaps_ab() ? tokens : channels) / kMmaChannels; }
};

// What two neighbouring blocks fetch once for both.
enum class Share { kNothing, kTokens, kWeights };

// Which kernel runs a GEMM on Hopper, and how its blocks cooperate.
struct GemmPlan {
  Tile tile;
  bool ping_pong = false;  // CUTLASS's kernel, which needs no more of a plan.
  Share share = Share::kNothing;
  int split = 1;     // Blocks that each sum a part of k.
  int resident = 1;  // Blocks that fit an SM.
  int blocks = 0;

  constexpr int pair() const { return share == Share::kNothing ? 1 : 2; }
  constexpr int cluster() const { return pair() * split; }
};

}  // namespace oprack
