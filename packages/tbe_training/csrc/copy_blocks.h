// Copies the blocks of a variable batch's output to or from their places in a shared buffer.
#pragma once

#include "batch.h"
#include "oprack/gpu.h"

namespace oprack {

struct BlockCopy {
  char *packed, *buffer;
  bool gather;            // From the buffer to the packed blocks.
  const int64_t* bounds;  // Of the packed blocks, in elements.
  IndexView starts;       // In the buffer.
  int64_t count, longest, buffer_size;
  int element_bytes;
  ErrorSink outside;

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
};

void launch_copy_blocks(const Gpu& gpu, const BlockCopy& copy);

}  // namespace oprack
