// The part of the output that one block computes at a time, and the shared memory that it takes.
#pragma once

#include "gemm/problem.h"

namespace oprack {

inline constexpr int kWarpgroup = 128;
inline constexpr int kWarpsOfGroup = kWarpgroup / kWarp;
inline constexpr int kMmaChannels = 64;  // wgmma's fixed side.
inline constexpr int kSlabBytes = 128;   // The widest row that TMA swizzles.
inline constexpr int kMaxStages = 16;

struct Tile {
  Math math;
  int channels, tokens;

  constexpr bool operator==(const Tile&) const = default;

  // Each multiplying warpgroup has `strips` of 64 channels, by all tokens.
  constexpr int warpgroups() const { return channels > kMmaChannels ? 2 : 1; }
  constexpr int strips() const { return channels / kMmaChannels / warpgroups(); }
  constexpr bool promotes() const { return math == Math::kFp8Precise || math == Math::kFp8Blocks; }

  // Block scales that differ by token cost shared-memory bandwidth on the side of the tokens, and
  // none on that of the channels. So these tiles are given the transposed problem: x in the place
  // of w, and w in that of x.
  constexpr bool flipped() const { return math == Math::kFp8Blocks && tokens >= 64; }

  // Two light blocks fit an SM. In a heavy one, the loading warpgroup gives up its registers.
  constexpr int sum_registers() const { return (strips() + promotes()) * tokens / 2; }
  constexpr bool light() const {
    return (sum_registers() + 16 * has_int4_weights(math)) * warpgroups() <= 64;
  }
  constexpr bool heavy() const { return warpgroups() == 2 && sum_registers() > 64; }
  constexpr int threads() const {
    return warpgroups() * kWarpgroup + (heavy() ? kWarpgroup : kWarp);
  }

  // A pipeline stage holds `depth` columns: slabs of x, then w.
  constexpr int depth() const { return math == Math::kBf16Int4 && tokens > 128 ? 64 : 128; }
  constexpr int x_row_bytes() const { return depth() * (math == Math::kBf16Int4 ? 2 : 1); }
  constexpr int w_row_bytes() const { return depth() / (has_int4_weights(math) ? 2 : 1); }
  constexpr int x_bytes() const { return tokens * x_row_bytes(); }
  constexpr int stage_bytes() const { return x_bytes() + channels * w_row_bytes(); }

  // Results leave in pieces of 64 channels, through up to four buffers for each warpgroup. Beside
  // block scales, the fourth would cost a stage.
  constexpr int piece_tokens() const { return tokens < 32 ? tokens : 32; }
  constexpr int piece_bytes() const { return piece_tokens() * kMmaChannels * 2; }
  constexpr int piece_buffers() const {
    return std::min(strips() * tokens / piece_tokens(), math == Math::kFp8Blocks ? 3 : 4);
  }

  // Shared memory holds those buffers, the token scales, the barriers, a `Work` for each stage, the
  // stages, and then each stage's block or group scales.
  constexpr int token_scales_at() const { return warpgroups() * piece_buffers() * piece_bytes(); }
  constexpr int barriers_at() const { return token_scales_at() + warpgroups() * tokens * 4; }
  constexpr int works_at() const { return barriers_at() + 2 * kMaxStages * 8; }
  constexpr int stages_at() const { return round_up(works_at() + kMaxStages * 16, 1024); }

  // A stage has a block scale for each row of x, and then one for each 64 rows of w. The loading
  // lanes copy them; but a heavy tile has their products, from a spare warp for each warpgroup.
  constexpr bool has_factors() const { return flipped() && heavy(); }
  constexpr bool copies_scales() const { return math == Math::kFp8Blocks && !has_factors(); }
  constexpr int scale_arrivals() const {
    return has_factors() ? warpgroups() : copies_scales() * kWarp;
  }
  constexpr int x_block_scales() const { return flipped() ? channels : tokens; }
  constexpr int w_block_scales() const { return (flipped() ? tokens : channels) / kMmaChannels; }
};

}  // namespace oprack
