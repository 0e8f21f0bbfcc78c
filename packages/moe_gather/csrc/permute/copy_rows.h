// out[i] = source[origin(i)], for rows of any dtype.
#pragma once

#include "routing/rank_blocks.h"

namespace oprack {

// Besides a row of the source, an origin may answer with this.
inline constexpr int64_t kZeroRow = -1;

// How an origin runs `last_at_most`.
struct BinarySearch {
  OPRACK_HOST_DEVICE int64_t operator()(const int64_t* sorted, int64_t count, int64_t value) const {
    return last_at_most(sorted, count, value);
  }
};

struct IndexOrigin {
  static constexpr int kUnitsPerLane = 2;
  IndexView indices;
  int64_t limit;
  ErrorSink bad;

  template <typename Search = BinarySearch>
  OPRACK_HOST_DEVICE int64_t operator()(int64_t i, Search = {}) const {
    const int64_t row = indices[i];
    if (in_range(row, limit)) return row;
    bad.report(i, row, limit);
    return kZeroRow;
  }
};

// Between (rank, expert) order and the chosen experts' (expert, rank) order.
struct ShuffleOrigin {
  static constexpr int kUnitsPerLane = 4;  // More, since a row is searched for.
  RankBlocks blocks;
  bool to_experts;

  template <typename Search = BinarySearch>
  OPRACK_HOST_DEVICE int64_t operator()(int64_t i, Search search = {}) const {
    return to_experts ? row_by_rank(i, search) : row_by_expert(i, search);
  }

  // Whether the rows up to the total only change places, so that the inverse says where each goes.
  bool permutes() const { return !blocks.padded && blocks.chosen.size() == blocks.experts; }

  // The padding before a rank's rows.
  OPRACK_HOST_DEVICE int64_t padding(int64_t rank) const {
    return blocks.padded ? rank * blocks.capacity - blocks.by_rank[rank * blocks.experts] : 0;
  }
  template <typename Search>
  OPRACK_HOST_DEVICE int64_t row_by_rank(int64_t row, Search search) const {
    const int64_t count = blocks.chosen_blocks();
    const int64_t total = blocks.by_expert[count], i = search(blocks.by_expert, count, row);
    if (row >= total) return kZeroRow;
    return padding(i % blocks.ranks) + blocks.by_rank[blocks.block_of(i)] + row -
           blocks.by_expert[i];
  }
  template <typename Search>
  OPRACK_HOST_DEVICE int64_t row_by_expert(int64_t row, Search search) const {
    const int64_t last_rank = blocks.padded ? row / blocks.capacity : blocks.ranks - 1;
    const int64_t count = (last_rank + 1) * blocks.experts;
    row -= padding(last_rank);
    const int64_t total = blocks.by_rank[count], block = search(blocks.by_rank, count, row);
    if (row >= total) return kZeroRow;
    const int64_t rank = block / blocks.experts, expert = block % blocks.experts;
    if (!blocks.chosen.holds(expert)) return kZeroRow;
    return blocks.by_expert[(expert - blocks.chosen.begin) * blocks.ranks + rank] + row -
           blocks.by_rank[block];
  }
};

struct CopyRows {
  Matrix source;  // Of bytes.
  void* out;      // Contiguous.
  int64_t rows;
};

template <typename Origin>
void launch_copy_rows(const Gpu& gpu, const CopyRows& problem, const Origin& origin);

}  // namespace oprack
