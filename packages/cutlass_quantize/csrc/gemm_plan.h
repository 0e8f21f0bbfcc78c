// Which compiled tile runs an FP8 GEMM.
#pragma once

#include "gemm_problem.h"

// Named channels x tokens. Each has a file in gemm_tiles/, which takes over a minute to compile.
// clang-format off
#define OPRACK_GEMM_TILES(X)                                          \
  X(64x16) X(64x32) X(64x64) X(64x128) X(128x128) X(128x128_pingpong) \
  X(64x32_precise) X(128x128_precise)
// clang-format on

namespace oprack {

#define OPRACK_ENUMERATE(name) k##name,
enum class GemmTile { OPRACK_GEMM_TILES(OPRACK_ENUMERATE) };
#undef OPRACK_ENUMERATE

// Take the smallest tile that still fits the problem into one wave, so that the most SMs stream
// weights. With several waves, ping-pong hides each tile's epilogue; on an H100 it came within
// 7% of cooperative 128x256 tiles on every shape tried, and was up to 20% quicker.
inline GemmTile plan_gemm(int64_t m, int64_t n, bool fast_accum, int sm_count) {
  using enum GemmTile;
  const auto one_wave = [&](int channels, int tokens) {
    return ceil_div(n, channels) * ceil_div(m, tokens) <= sm_count;
  };
  if (!fast_accum) return m <= 32 || one_wave(64, 32) ? k64x32_precise : k128x128_precise;
  if (m <= 16) return k64x16;
  if (m <= 32) return k64x32;
  if (m <= 64 || one_wave(64, 64)) return k64x64;
  if (m <= 128 || one_wave(64, 128)) return k64x128;
  return one_wave(128, 128) ? k128x128 : k128x128_pingpong;
}

#define OPRACK_DECLARE(name) void gemm_##name(const Gpu& gpu, const GemmProblem& problem);
OPRACK_GEMM_TILES(OPRACK_DECLARE)
#undef OPRACK_DECLARE

inline void launch_gemm(const Gpu& gpu, GemmTile tile, const GemmProblem& problem) {
#define OPRACK_LAUNCH(name) \
  if (tile == GemmTile::k##name) return gemm_##name(gpu, problem);
  OPRACK_GEMM_TILES(OPRACK_LAUNCH)
#undef OPRACK_LAUNCH
}

}  // namespace oprack
