// The sum of each segment of a flat array. Whole chunks inside long segments are added up first,
// by all workers, so that no segment leaves one worker with much to do.
#pragma once

#include "oprack/gpu.h"
#include "sums/sums.h"

namespace oprack {

struct SegmentSum {
  static constexpr int kChunk = 1024;

  IndexView bounds;  // In steps of `scale` values.
  const void* values;
  void* output;
  int64_t segments, scale, count, limit;  // `limit` is the highest bound that fits `count` values.
  DType dtype;
  ErrorSink bad_segment;  // The segment and its two bounds.
  ErrorSink overflow;     // The segment.

  OPRACK_HOST_DEVICE int64_t operator[](int64_t s) const {
    return clamp(bounds[s], 0, limit) * scale;
  }

  // Empty if the bounds are bad.
  OPRACK_HOST_DEVICE Range values_of(int64_t s) const {
    const Range given = range_at(bounds, s);
    if (given.within(limit)) return {given.begin * scale, given.end * scale};
    bad_segment.report(s, given.begin, given.end);
    return {};
  }

  // The chunks that lie wholly inside a range. If none does, they start and end where it ends.
  OPRACK_HOST_DEVICE static Range whole_chunks(Range range) {
    const Range inner{round_up(range.begin, kChunk), range.end / kChunk * kChunk};
    return inner.size() > 0 ? inner : Range{range.end, range.end};
  }

  template <typename T>
  OPRACK_HOST_DEVICE void store(int64_t s, SumOf<T> sum) const {
    bool fits;
    static_cast<T*>(output)[s] = narrow<T>(sum, fits);
    if (!fits) overflow.report(s);
  }
};

void launch_segment_sum(const Gpu& gpu, const SegmentSum& sum);

}  // namespace oprack
