#pragma once

#include <cstring>

#include "ids/invert.h"
#include "oprack/parallel_cpu.h"

namespace oprack {

// A permutation leaves 0 in one place only, which is that of its first value.
inline void find_repeat(const Inversion& job) {
  const IndexView inverse{job.inverse.data, job.inverse.wide};
  const int64_t zeros = with_pointer(inverse, [&](const auto* places) -> int64_t {
    return std::count(places, places + job.count, 0);
  });
  for (int64_t i = 0; i < (zeros == 1 ? 1 : job.count); ++i) {
    const int64_t target = job.target(i);
    if (target >= 0 && inverse[target] != i) return job.repeat.report(target);
  }
}

// Each thread reads all of `permute` and writes its own part of the result, so repeats cannot race.
inline void invert_cpu(const Inversion& shared) {
  constexpr int64_t kPart = 1 << 20;  // Smaller results stay in cache, and gain nothing.
  parallel_ranges(ceil_div(shared.count, kPart), kPart, [&](int64_t first, int64_t last) {
    const Inversion job = shared;
    const Range own{first * kPart, std::min(last * kPart, job.count)};
    const int bytes = job.inverse.bytes_each();
    std::memset(static_cast<char*>(job.inverse.data) + own.begin * bytes, 0, own.size() * bytes);
    int64_t elsewhere;
    for (int64_t i = 0; i < job.count; ++i) {
      const int64_t target = job.target(i);
      const bool mine = in_range(target - own.begin, own.size());
      IndexOutput{mine ? job.inverse.data : &elsewhere, job.inverse.wide}.set(target * mine, i);
    }
  });
  find_repeat(shared);
}

}  // namespace oprack
