// How the threads of a transfer share the rows.
#pragma once

#include "oprack/basics.h"

namespace oprack {

inline constexpr int kTransferThreads = 1024;  // In a block.
inline constexpr int kTransferDepth = 4;       // The rows that each group of lanes has in flight.

struct TransferPlan {
  int piece_bytes;  // What a thread moves at once.
  int lanes;        // For one row.
  int64_t max_width;
  int64_t threads;
};

// On an H200, an SM writes 8 GB/s to the host, and eight fill the link. More would reach into too
// many pages at once, and a prefetch would take them from the dense model.
inline constexpr int kFillBlocks = 8;

inline TransferPlan plan_transfer(int piece_bytes, int64_t max_width, int value_bytes,
                                  int64_t most_rows, int64_t blocks) {
  const int lanes = power_of_two_within(max_width * value_bytes / piece_bytes, 1, kWarp);
  return {piece_bytes, lanes, max_width,
          std::min(blocks * kTransferThreads, ceil_div(most_rows, kTransferDepth) * lanes)};
}

}  // namespace oprack
