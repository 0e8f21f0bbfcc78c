#pragma once

#include "oprack/parallel_cpu.h"
#include "routing/top_k.h"

namespace oprack {

template <typename T>
void top_k_cpu(const TopK& p) {
  const T* scores = static_cast<const T*>(p.scores.data);
  const int64_t valid = p.tokens.get();
  parallel_ranges(valid, p.experts, [&](int64_t begin, int64_t end) {
    std::vector<uint64_t> standings(p.experts);
    for (int64_t token = begin; token < end; ++token) {
      for (int expert = 0; expert < p.experts; ++expert) {
        standings[expert] = standing(scores[p.scores.offset(token, expert)], expert);
      }
      std::ranges::partial_sort(standings, standings.begin() + p.k, std::greater{});
      for (int i = 0; i < p.k; ++i) p.picks[token * p.k + i] = p.pick(standings[i]);
    }
  });
  std::fill(p.picks + valid * p.k, p.picks + p.tokens.all * p.k, p.experts);
}

}  // namespace oprack
