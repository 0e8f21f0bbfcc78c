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
};

// One row of `permutes`, turned so that data always flows from source to destination.
struct Segment {
  int64_t source, destination, source_column, destination_column, width;
};

// Destination columns that no segment covers become zero. Those that several cover get the sum,
// in the order of `permutes`, if `reverse`; otherwise they are an error.
struct ColumnCopy {
  IndexView permutes;                           // [segments, 6]
  IndexView source_widths, destination_widths;  // The caller's claims, which are only checked.
  int64_t rows, segments;
  int sources, destinations;
  int element_bytes;
  DType dtype;
  bool reverse;
  ErrorSink bad_segment, overlap, bad_source_width, bad_destination_width;

  OPRACK_HOST_DEVICE Segment segment(int64_t i) const {
    const int64_t at = i * 6;
    const int from = reverse, to = !reverse;
    return {permutes[at + from], permutes[at + to], permutes[at + 2 + from], permutes[at + 2 + to],
            permutes[at + 4]};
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
    for (int64_t i = worker; i < segments; i += workers) {
      if (!fits(segment(i), blocks)) bad_segment.report(i);
    }
  }
};

// A GPU block fills this many bytes of each of its rows of one destination.
inline constexpr int kTileBytes = 2048;
inline constexpr int kRowBatch = 8;  // Rows whose loads a thread keeps in flight together.

// Every block reads the whole plan, so it takes enough rows to dwarf that, unless the GPU would
// then stand partly idle.
inline int64_t plan_rows_per_block(int64_t rows, int64_t column_tiles, int64_t row_bytes,
                                   int sm_count) {
  constexpr int64_t kBlockBytes = 64 * 1024;  // On Hopper, 32 to 128 KB are within 5%.
  const int64_t enough = ceil_div(kBlockBytes * column_tiles, row_bytes);
  const int64_t spread = ceil_div(rows * column_tiles, 4 * sm_count);
  return round_up(clamp(std::min(enough, spread), 1, 4096), kRowBatch);
}

void column_copy_cpu(const ColumnCopy& copy, const std::vector<Block>& blocks);
void launch_column_copy(const Gpu& gpu, const ColumnCopy& copy, std::vector<Block> blocks);

}  // namespace oprack
