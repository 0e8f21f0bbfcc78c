// Copies the blocks of a variable batch's output to or from their places in a shared buffer.
#pragma once

#include "lookup/batch.h"
#include "oprack/gpu.h"

namespace oprack {

struct BlockCopy {
  char *packed, *buffer;
  bool gather;            // From the buffer to the packed blocks.
  const int64_t* bounds;  // Of the packed blocks, in elements.
  IndexView starts;       // In the buffer.
  int64_t count, longest, buffer_size;
  int element_bytes;
  ErrorSink outside, overlap;

  struct Bytes {
    char* to;
    const char* from;  // Null stands for zeros.
    int64_t count;
  };

  OPRACK_HOST_DEVICE Bytes block(int64_t i, bool reports) const {
    const int64_t size = bounds[i + 1] - bounds[i], start = starts[i], bytes = size * element_bytes;
    char* here = packed + bounds[i] * element_bytes;
    if (start < 0 || start > buffer_size - size) {
      if (reports) outside.report(size, start, buffer_size);
      return {here, nullptr, gather ? bytes : 0};
    }
    char* there = buffer + start * element_bytes;
    return gather ? Bytes{here, there, bytes} : Bytes{there, here, bytes};
  }

  OPRACK_HOST_DEVICE void check_apart(int64_t i, int64_t j) const {
    const auto starts_inside = [&](int64_t a, int64_t b) {
      const uint64_t distance = static_cast<uint64_t>(starts[a]) - starts[b];
      return bounds[a + 1] > bounds[a] &&
             distance < static_cast<uint64_t>(bounds[b + 1] - bounds[b]);
    };
    if (starts_inside(i, j) || starts_inside(j, i)) overlap.report(starts[j], starts[i]);
  }
};

void launch_copy_blocks(const Gpu& gpu, const BlockCopy& copy);

}  // namespace oprack
