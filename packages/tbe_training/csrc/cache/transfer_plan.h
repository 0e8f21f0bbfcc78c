// How the threads of a transfer share the rows.
#pragma once

#include "oprack/basics.h"

namespace oprack {

inline constexpr int kCacheThreads = 512;  // In a block.

struct TransferPlan {
  int piece_bytes;  // What a thread moves at once.
  int lanes;        // For one row.
  int64_t threads;
};

// A link of 50 GB/s with a latency of 2 µs needs 100 kB in flight, and 24 blocks hold twice that. A
// prefetch takes no more, and so leaves the other SMs to the dense model.
inline TransferPlan plan_transfer(int piece_bytes, int64_t widest_bytes, int64_t most_rows,
                                  bool prefetches, int sm_count) {
  const int lanes = power_of_two_within(widest_bytes / piece_bytes, 1, kWarp);
  const int64_t blocks = prefetches ? std::min(24, sm_count) : 2 * sm_count;
  return {piece_bytes, lanes, std::min(blocks * kCacheThreads, most_rows * lanes)};
}

}  // namespace oprack
