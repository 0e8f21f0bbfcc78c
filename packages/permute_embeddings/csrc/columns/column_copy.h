// Moves ranges of columns between matrices that have the same number of rows.
#pragma once

#include <vector>

#include "oprack/gpu.h"

namespace oprack {

// A source or a destination, measured in elements.
struct Block {
  char* data;
  int64_t stride, width;
  int64_t first_tile;  // For destinations on the GPU: the column tiles of all earlier ones.

  static Block of(const Matrix& matrix) {
    return {static_cast<char*>(const_cast<void*>(matrix.data)), matrix.stride, matrix.width, 0};
  }
};

// One row of `permutes`, turned so that data always flows from source to destination.
struct Segment {
  int64_t source, destination, source_column, destination_column, width;
};

// The plan of `permute_pooled_embs`: output block i is block `order[i]` of the one input.
struct BlockOrder {
  IndexView order, input_offsets, output_offsets;
  int64_t input_blocks;
  ErrorSink bad_ends;  // Where the output offsets start and end, and the columns.

  OPRACK_HOST_DEVICE Segment segment(int64_t i) const {
    const int64_t block = order[i];
    const Range to{output_offsets[i], output_offsets[i + 1]};
    if (!in_range(block, input_blocks)) return {-1};
    const Range from{input_offsets[block], input_offsets[block + 1]};
    return {0, 0, from.begin, to.begin, from.size() == to.size() ? to.size() : -1};
  }
};

// Destination columns that no segment covers become zero. Those that several cover get the sum,
// in the order of `permutes`, if `reverse`; otherwise they are an error.
struct ColumnCopy {
  IndexView permutes;                           // [segments, 6]
  IndexView source_widths, destination_widths;  // The caller's claims, which are only checked.
  bool by_order;  // Whether `block_order` takes the place of those three.
  BlockOrder block_order;
  int64_t rows, segments;
  int sources, destinations;
  int element_bytes;
  DType dtype;
  bool reverse;
  ErrorSink bad_segment, overlap, bad_source_width, bad_destination_width;

  OPRACK_HOST_DEVICE Segment segment(int64_t i) const {
    const Segment s =
        by_order ? block_order.segment(i) : with_pointer(permutes, [&](const auto* table) {
          const auto* row = table + i * 6;
          return Segment{row[0], row[1], row[2], row[3], row[4]};
        });
    return reverse
               ? Segment{s.destination, s.source, s.destination_column, s.source_column, s.width}
               : s;
  }

  // `blocks` holds the sources, then the destinations.
  OPRACK_HOST_DEVICE bool fits(const Segment& s, const Block* blocks) const {
    if (!in_range(s.source, sources) || !in_range(s.destination, destinations)) return false;
    const auto within = [&](int64_t column, int64_t limit) {
      return in_range(column, limit + 1) && in_range(s.width, limit - column + 1);
    };
    return within(s.source_column, blocks[s.source].width) &&
           within(s.destination_column, blocks[sources + s.destination].width);
  }

  // Reports what is wrong with the plan. Workers 0 to `workers` - 1 share the job.
  OPRACK_HOST_DEVICE void audit(const Block* blocks, int worker, int workers) const {
    for (int64_t i = worker; i < segments; i += workers) {
      if (!fits(segment(i), blocks)) bad_segment.report(i);
    }
    if (by_order) {
      const Range all{block_order.output_offsets[0], block_order.output_offsets[segments]};
      if (worker == 0 && (all.begin != 0 || all.end != blocks[0].width)) {
        block_order.bad_ends.report(all.begin, all.end, blocks[0].width);
      }
      return;
    }
    for (int i = worker; i < sources; i += workers) {
      if (source_widths[i] != blocks[i].width) {
        bad_source_width.report(i, source_widths[i], blocks[i].width);
      }
    }
    for (int i = worker; i < destinations; i += workers) {
      if (destination_widths[i] != blocks[sources + i].width) {
        bad_destination_width.report(i, destination_widths[i], blocks[sources + i].width);
      }
    }
  }
};

inline constexpr int kInlineBlocks = 32;  // That travel in a kernel's arguments.

bool try_staged_column_copy(const Gpu& gpu, const ColumnCopy& copy,
                            const std::vector<Block>& blocks);
void column_copy_cpu(const ColumnCopy& copy, const std::vector<Block>& blocks);
void launch_column_copy(const Gpu& gpu, const ColumnCopy& copy, std::vector<Block> blocks);

}  // namespace oprack
