// Fills an output segment by segment, from runs of source rows. A layout says which; it has
//   int64_t segments;
//   int64_t operator[](s): the first output row of segment s, or for s == segments, the end;
//   Range source(s): the source rows of segment s, or none if what defines it is bad;
//   int64_t audits() and void audit(i): independent checks that report what is bad.
// A run that is too long is cut. Output rows that no run reaches take the fill.
#pragma once

#include "oprack/gpu.h"

namespace oprack {

struct Fill {
  uint32_t words[kVectorBytes / 4] = {};  // One element, repeated.
};

struct SegmentCopy {
  const void* source;  // Contiguous, like the output.
  void* output;
  int64_t source_rows, rows, row_bytes;
  Fill fill;
};

// Writes the numbers of the source rows in place of their contents, and fills with zero.
struct SegmentNumbers {
  IndexOutput output;
  int64_t rows;
};

// Defined in segment_copy.cuh. A .cu file instantiates them for its layouts.
template <typename Layout>
void launch_segment_copy(const Gpu& gpu, const SegmentCopy& copy, const Layout& layout);
template <typename Layout>
void launch_segment_numbers(const Gpu& gpu, const SegmentNumbers& numbers, const Layout& layout);

}  // namespace oprack
