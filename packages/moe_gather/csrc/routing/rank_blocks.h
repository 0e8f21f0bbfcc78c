// Rows that come in blocks, one for each rank and expert, whose sizes are on the device.
#pragma once

#include "oprack/gpu.h"

namespace oprack {

struct RankBlocks {
  IndexView counts;  // [ranks, experts]
  int64_t ranks, experts;
  int64_t capacity;  // The rows of all ranks, or of each rank if `padded`.
  bool padded;
  Range chosen;  // The experts of `by_expert` and `totals`.
  ErrorSink negative, too_many;

  // `sum` fills the rest, after bad counts as if all were zero.
  int64_t* by_rank;    // Each block's first row in (rank, expert) order, unpadded; then the total.
  int64_t* by_expert;  // Right after those, the same for the chosen blocks by (expert, rank).
  IndexOutput totals;  // The rows of each chosen expert, then of all of them. May have no data.

  OPRACK_HOST_DEVICE int64_t blocks() const { return ranks * experts; }
  OPRACK_HOST_DEVICE int64_t chosen_blocks() const { return ranks * chosen.size(); }
  // The number in `by_rank` of entry `i` of `by_expert`.
  OPRACK_HOST_DEVICE int64_t block_of(int64_t i) const {
    return i % ranks * experts + chosen.begin + i / ranks;
  }

  // `threads` is one thread, or a block of them. Each of its methods ends in a barrier.
  template <typename ThreadGroup>
  OPRACK_HOST_DEVICE void sum(const ThreadGroup& threads) const {
    bool bad = false;
    threads.prefix_sums(blocks(), by_rank, [&](int64_t block) {
      const int64_t count = counts[block];
      if (count < 0) negative.report(block, count);
      bad |= count < 0;
      return clamp(count, 0, capacity + 1);
    });
    threads.each(ranks, [&](int64_t rank) {
      if (by_rank[(rank + 1) * experts] - by_rank[padded ? rank * experts : 0] <= capacity) return;
      too_many.report(capacity, rank);
      bad = true;
    });
    bad = threads.any(bad);
    if (bad) threads.each(blocks() + 1, [&](int64_t block) { by_rank[block] = 0; });

    threads.prefix_sums(chosen_blocks(), by_expert, [&](int64_t i) {
      const int64_t block = block_of(i);
      return by_rank[block + 1] - by_rank[block];
    });
    if (totals.data == nullptr) return;
    threads.each(chosen.size() + 1, [&](int64_t i) {
      const int64_t before = by_expert[i * ranks];
      totals.set(i, i < chosen.size() ? by_expert[(i + 1) * ranks] - before : before);
    });
  }
};

void launch_rank_blocks(const Gpu& gpu, const RankBlocks& blocks);

}  // namespace oprack
