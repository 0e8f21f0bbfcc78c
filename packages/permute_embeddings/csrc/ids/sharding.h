// Which rank holds an id under row-wise sharding, and what the id is called there.
#pragma once

#include "oprack/arithmetic.h"
#include "oprack/gpu.h"

namespace oprack {

struct Shard {
  uint32_t rank;
  uint64_t id;
};

// One feature's rule. Ids are read as unsigned.
struct ShardRule {
  Divisor rank_size;  // The ids in all of a rank's blocks; may be 0.
  Divisor blocks, blocks_per_rank;
  IndexView boundaries;  // May be null.
  uint32_t ranks;
  bool keep_id;
  uint64_t padding;  // -1, which tables skip. Without a block size, it is a hash like any other.

  OPRACK_HOST_DEVICE Shard operator()(uint64_t id) const {
    const Shard shard = boundaries.data != nullptr ? uneven(id) : even(id);
    return {shard.rank, keep_id || (id == padding && rank_size.value != 0) ? id : shard.id};
  }

  OPRACK_HOST_DEVICE Shard even(uint64_t id) const {
    if (rank_size.value != 0) {
      const auto [rank, rest] = rank_size.divide(id);
      if (rank < ranks) return {static_cast<uint32_t>(rank), rest};
    }
    const auto [turn, block] = blocks.divide(id);
    return {static_cast<uint32_t>(blocks_per_rank.divide(block).quotient), turn};
  }

  // With no block size, ids are dealt round the blocks, which are spread over the boundaries.
  OPRACK_HOST_DEVICE Shard uneven(uint64_t id) const {
    const bool dealt = rank_size.value == 0;
    const int64_t end = boundaries[ranks];
    const auto [turn, block] = blocks.divide(id);
    const auto [each, spare] = blocks.divide(end);
    const int64_t place = dealt ? block * each + product_over_blocks(block, spare) : id;
    const int64_t rank = last_at_most(boundaries, ranks, place);
    if (rank < 0 || place >= end) return {static_cast<uint32_t>(id % ranks), id / ranks};
    return {static_cast<uint32_t>(rank), dealt ? turn : id - boundaries[rank]};
  }

  // Both factors are below `blocks`, so up to 2^32 blocks their product fits 64 bits.
  OPRACK_HOST_DEVICE uint64_t product_over_blocks(uint64_t a, uint64_t b) const {
    if (blocks.value <= uint64_t{1} << 32) return blocks.divide(a * b).quotient;
    return static_cast<unsigned __int128>(a) * b / blocks.value;
  }
};

// Any of the arrays may be null.
struct Sharding {
  IndexView block_sizes, total_blocks;
  const IndexView* boundaries;
  const bool* keep_ids;
  bool keep_all_ids;
  uint64_t padding;
  int64_t features;
  uint32_t ranks;
  ErrorSink bad_size, bad_blocks;  // The feature, the value and `ranks`.
  ErrorSink bad_boundary;          // The feature, the position and the value.

  // Reports bad values, and leaves them out.
  OPRACK_HOST_DEVICE ShardRule rule(int64_t feature) const {
    int64_t size = block_sizes.data ? block_sizes[feature] : 0;
    int64_t blocks = total_blocks.data ? total_blocks[feature] : ranks;
    if (blocks <= 0 || blocks % ranks != 0) {
      bad_blocks.report(feature, blocks, ranks);
      blocks = ranks;
    }
    if (size < 0 || size > INT64_MAX / (blocks / ranks)) {
      bad_size.report(feature, size);
      size = 0;
    }
    for (int64_t i = 0, previous = 0; boundaries && i <= ranks; ++i) {
      const int64_t value = boundaries[feature][i];
      if (value < previous) bad_boundary.report(feature, i, value);
      previous = value;
    }
    return {Divisor(size * (blocks / ranks)),
            Divisor(blocks),
            Divisor(blocks / ranks),
            boundaries ? boundaries[feature] : IndexView{},
            ranks,
            keep_ids ? keep_ids[feature] : keep_all_ids,
            padding};
  }
};

}  // namespace oprack
