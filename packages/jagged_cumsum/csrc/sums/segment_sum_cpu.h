#pragma once

#include "oprack/parallel_cpu.h"
#include "sums/segment_sum.h"
#include "sums/sums_cpu.h"

namespace oprack {

template <typename T>
void segment_sum_cpu(const SegmentSum& sum) {
  constexpr int kChunk = SegmentSum::kChunk;
  const T* values = static_cast<const T*>(sum.values);
  std::vector<SumOf<T>> chunk_sums(sum.count / kChunk);
  parallel_each(chunk_sums.size(), kChunk, [&](int64_t chunk) {
    const int64_t s = last_at_most(sum, sum.segments, chunk * kChunk);
    if (sum[s + 1] >= (chunk + 1) * kChunk)
      chunk_sums[chunk] = sum_cpu(values + chunk * kChunk, kChunk);
  });
  parallel_each(sum.segments, std::min<int64_t>(sum.count / sum.segments + 4, kChunk),
                [&](int64_t s) {
                  const Range all = sum.values_of(s), inner = SegmentSum::whole_chunks(all);
                  SumOf<T> total = sum_cpu(values + all.begin, inner.begin - all.begin);
                  if (inner.size() > 0) {
                    for (int64_t i = inner.begin; i < inner.end; i += kChunk)
                      total += chunk_sums[i / kChunk];
                    total += sum_cpu(values + inner.end, all.end - inner.end);
                  }
                  sum.store<T>(s, total);
                });
}

}  // namespace oprack
