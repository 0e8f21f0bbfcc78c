#pragma once

#include "sparse/offsets.h"

namespace oprack {

template <typename Source>
void prefix_sum_cpu(const PrefixSum<Source>& job) {
  const auto [source, count, offsets] = job;  // Copies, which the stores cannot alias.
  if (offsets == nullptr) return;
  int64_t total = offsets[0] = 0;
  for (int64_t i = 0; i < count; ++i) offsets[i + 1] = total += source.accept(i, source.load(i));
}

}  // namespace oprack
