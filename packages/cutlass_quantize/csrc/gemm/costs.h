// The constants of the planner's model of a GEMM's time. tuned.h has their values.
#pragma once

#include <array>

#include "gemm/tiles.h"

namespace oprack {

struct GemmCosts {
  double memory_bytes_per_ns;
  double lone_sm_bytes_per_ns;  // If no neighbour reads the same operand.
  double epilogue_ns, epilogue_ns_per_output;
  double join_ns_per_part, join_ns_per_output;  // For adding up a split k.
  double late_start_ns;                         // If the next kernel finds no free SMs.
  double two_resident;  // The share of their time that two small blocks take on one SM.
  double ping_pong_ns, streaming_ping_pong_ns, ping_pong_end_ns;
  double zero_row_ns;                      // For a row past the end of x.
  std::array<double, kTileCount> tile_ns;  // For 128 columns of each of `kTiles`.
};

}  // namespace oprack
