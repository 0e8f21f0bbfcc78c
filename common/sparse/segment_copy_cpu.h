// The CPU kernels of segment_copy.h.
#pragma once

#include <cstring>

#include "oprack/parallel_cpu.h"
#include "sparse/segment_copy.h"

namespace oprack {

// Cuts output rows [0, rows) at segment starts, and calls `body(segment, its first row, chunk)`.
// Rows before the first segment have the number -1, and those after the last `segments`.
template <typename Starts, typename Body>
void for_chunks_cpu(const Starts& starts, int64_t segments, int64_t rows, int64_t cost,
                    const Body& body) {
  parallel_ranges(rows, cost, [&](int64_t row, int64_t end) {
    int64_t segment = last_at_most(starts, segments + 1, row);
    for (int64_t start = segment < 0 ? 0 : starts[segment]; row < end; ++segment) {
      const int64_t next = segment < segments ? starts[segment + 1] : end;
      const int64_t stop = clamp(next, row, end);
      if (row < stop) body(start < 0 ? -1 : segment, std::max<int64_t>(start, 0), Range{row, stop});
      row = stop;
      start = next;
    }
  });
}

namespace segment_copy_detail {

// Calls `move(first source row, output rows)` and `fill(output rows)`.
template <typename Layout, typename Move, typename FillRows>
void walk_cpu(const Layout& layout, int64_t rows, int64_t cost, const Move& move,
              const FillRows& fill) {
  parallel_each(layout.audits(), 4, [&](int64_t i) { layout.audit(i); });
  for_chunks_cpu(layout, layout.segments, rows, cost, [&](int64_t s, int64_t start, Range chunk) {
    const Range run = in_range(s, layout.segments) ? layout.source(s) : Range{};
    const int64_t skipped = chunk.begin - start;
    const int64_t filled = chunk.begin + clamp(run.size() - skipped, 0, chunk.size());
    if (chunk.begin < filled) move(run.begin + skipped, Range{chunk.begin, filled});
    if (filled < chunk.end) fill(Range{filled, chunk.end});
  });
}

inline void fill_bytes(char* to, int64_t bytes, Fill fill) {
  if (std::ranges::max(fill.words) == 0) {
    std::memset(to, 0, bytes);
    return;
  }
  for (; bytes >= kVectorBytes; bytes -= kVectorBytes, to += kVectorBytes) {
    std::memcpy(to, &fill, kVectorBytes);
  }
  std::memcpy(to, &fill, bytes);
}

}  // namespace segment_copy_detail

template <typename Layout>
void segment_copy_cpu(const SegmentCopy& copy, const Layout& layout) {
  const char* from = static_cast<const char*>(copy.source);
  char* to = static_cast<char*>(copy.output);
  const int64_t row_bytes = copy.row_bytes;
  const auto move = [=](int64_t first, Range rows) {
    std::memcpy(to + rows.begin * row_bytes, from + first * row_bytes, rows.size() * row_bytes);
  };
  const auto pad = [=, fill = copy.fill](Range rows) {
    segment_copy_detail::fill_bytes(to + rows.begin * row_bytes, rows.size() * row_bytes, fill);
  };
  segment_copy_detail::walk_cpu(layout, copy.rows, row_bytes / 4, move, pad);
}

template <typename Layout>
void segment_numbers_cpu(const SegmentNumbers& numbers, const Layout& layout) {
  const auto count = [to = numbers.output](int64_t first, Range rows, int64_t step = 1) {
    const IndexOutput local = to;
    for (int64_t i = 0; i < rows.size(); ++i) local.set(rows.begin + i, first + i * step);
  };
  const auto pad = [&](Range rows) { count(0, rows, 0); };
  segment_copy_detail::walk_cpu(layout, numbers.rows, 1, count, pad);
}

}  // namespace oprack
