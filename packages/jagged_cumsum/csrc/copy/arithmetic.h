// A segment copy that adds its rows to those of another tensor, or multiplies the two.
#pragma once

#include "oprack/dispatch.h"
#include "sparse/segment_copy.h"

namespace oprack {

struct SegmentArithmetic {
  SegmentCopy copy;     // Its fill is zero.
  const void* operand;  // Contiguous, and shaped as the output.
  DType dtype;
  bool multiplies;
};

template <typename T>
OPRACK_HOST_DEVICE T combined(T first, T second, bool multiplies) {
  const Accumulator<T> a = first, b = second;
  return multiplies ? a * b : a + b;
}

template <typename Layout>
void launch_segment_arithmetic(const Gpu& gpu, const SegmentArithmetic& job, const Layout& layout);

}  // namespace oprack
