// The planner's costs on an NVIDIA H100 80GB HBM3. benchmarks/tune.py rewrites this file.
#pragma once

#include "gemm/costs.h"

namespace oprack {

// clang-format off
inline constexpr GemmCosts kTunedCosts{
    .memory_bytes_per_ns = 3650,
    .lone_sm_bytes_per_ns = 66,
    .epilogue_ns = 65,
    .epilogue_ns_per_output = 0.073,
    .join_ns_per_part = 290,
    .join_ns_per_output = 0.1,
    .late_start_ns = 680,
    .two_resident = 0.84,
    .ping_pong_ns = 312,
    .streaming_ping_pong_ns = 365,
    .ping_pong_end_ns = 4000,
    .zero_row_ns = 3,
    .tile_ns = {
        170,  // fp8_64x16
        173,  // fp8_64x32
        180,  // fp8_64x64
        210,  // fp8_64x96
        235,  // fp8_64x128
        225,  // fp8_128x32
        235,  // fp8_128x64
        295,  // fp8_128x96
        330,  // fp8_128x128
        425,  // fp8_128x160
        475,  // fp8_128x192
        550,  // fp8_128x224
        610,  // fp8_128x256
        615,  // fp8_256x128
        190,  // fp8_precise_64x16
        200,  // fp8_precise_64x32
        210,  // fp8_precise_64x64
        240,  // fp8_precise_128x64
        368,  // fp8_precise_128x128
        485,  // fp8_precise_128x192
        635,  // fp8_precise_256x128
        195,  // fp8_blocks_64x16
        200,  // fp8_blocks_64x32
        270,  // fp8_blocks_64x64
        340,  // fp8_blocks_64x128
        415,  // fp8_blocks_128x128
        800,  // fp8_blocks_256x128
        170,  // int8_64x16
        173,  // int8_64x32
        180,  // int8_64x64
        235,  // int8_64x128
        235,  // int8_128x64
        340,  // int8_128x128
        470,  // int8_128x192
        595,  // int8_128x256
        345,  // bf16_int4_64x16
        350,  // bf16_int4_64x32
        410,  // bf16_int4_64x64
        505,  // bf16_int4_128x16
        795,  // bf16_int4_128x128
        1035,  // bf16_int4_128x192
        1290,  // bf16_int4_128x256
        345,  // fp8_int4_64x32
        350,  // fp8_int4_64x64
        535,  // fp8_int4_128x16
        690,  // fp8_int4_128x128
        910,  // fp8_int4_128x256
    }};
// clang-format on

}  // namespace oprack
