#pragma once

#include "gemm/tile.h"

namespace oprack {

// The tiles that the build compiles a kernel for, as policies, channels and tokens. Each is the
// quickest somewhere on the projections of Llama 8B and 70B. Of two that tie, the first is taken.
// clang-format off
inline constexpr Tile kTiles[] = {
    {kFp8, 64, 16}, {kFp8, 64, 32}, {kFp8, 64, 64}, {kFp8, 64, 96},
    {kFp8, 64, 128}, {kFp8, 128, 32}, {kFp8, 128, 64}, {kFp8, 128, 96},
    {kFp8, 128, 128}, {kFp8, 128, 160}, {kFp8, 128, 192}, {kFp8, 128, 224},
    {kFp8, 128, 256}, {kFp8, 256, 128},

    {kFp8Precise, 64, 16}, {kFp8Precise, 64, 32}, {kFp8Precise, 64, 64},
    {kFp8Precise, 128, 64}, {kFp8Precise, 128, 128}, {kFp8Precise, 128, 192},
    {kFp8Precise, 256, 128},

    {kFp8Blocks, 64, 16}, {kFp8Blocks, 64, 32}, {kFp8Blocks, 64, 64},
    {kFp8Blocks, 64, 128}, {kFp8Blocks, 128, 128}, {kFp8Blocks, 256, 128},

    {kInt8, 64, 16}, {kInt8, 64, 32}, {kInt8, 64, 64}, {kInt8, 64, 128},
    {kInt8, 128, 64}, {kInt8, 128, 128}, {kInt8, 128, 192}, {kInt8, 128, 256},

    {kBf16Int4, 64, 16}, {kBf16Int4, 64, 32}, {kBf16Int4, 64, 64},
    {kBf16Int4, 128, 16}, {kBf16Int4, 128, 128}, {kBf16Int4, 128, 192},
    {kBf16Int4, 128, 256},

    {kFp8Int4, 64, 32}, {kFp8Int4, 64, 64}, {kFp8Int4, 128, 16},
    {kFp8Int4, 128, 128}, {kFp8Int4, 128, 256},
};
// clang-format on

inline constexpr int kTileCount = std::size(kTiles);

}  // namespace oprack
